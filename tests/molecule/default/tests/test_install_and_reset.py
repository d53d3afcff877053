"""site.yml and check.yml on a bare host, and reset.yml, which makes the host bare again."""

import json
import re

import pytest

from lab.image import POD_IMAGE
from lab.lab import Lab
from lab.node import eventually
from lab.playbooks import play, play_and_fail, with_unreachable_host
from lab.snapshots import BARE, INSTALLED

pytestmark = pytest.mark.starts_from(BARE)
CONFIG = "/etc/containerd/config.toml"
TOOLKIT = "/usr/bin/nvidia-container-runtime"
RUNTIME_CLASSES = "/apis/node.k8s.io/v1/runtimeclasses"
LIST_TASKS = "ctr --namespace k8s.io tasks list"
HANDLER_LOG = "/run/handler.log"


def differences_from_the_original(node):
    """Returns the lines of the VM's file list that are gone, and those that are new."""
    original = set(Lab.original_files.read_text().splitlines())
    now = set(node.vm.list_files().splitlines())
    return sorted(original - now), sorted(now - original)


def install_toolkit(node):
    """Installs a stand-in for NVIDIA's runtime, which only runs runc, as there is no GPU."""
    node.vm.write(TOOLKIT, f'#!/bin/sh\necho "$@" >>{HANDLER_LOG}\nexec runc "$@"\n')
    node.vm.shell(f"chmod +x {TOOLKIT}")


@pytest.mark.starts_from(INSTALLED)
def test_reset_leaves_the_files_and_the_node_as_they_were_and_the_pod_running(node):
    pod = node.start_pod(gpus=1)
    container = node.container_id(pod)

    # On containerd 1.7, site.yml has turned CDI on, and the pod needs it for as long as it runs.
    needs_cdi = "enable_cdi" in node.vm.read(CONFIG)
    if needs_cdi:
        assert f"no GPU in default/{pod}" in play_and_fail("reset").text

    played = play("reset", *(["--skip-tags=runtime"] if needs_cdi else []))

    assert "Kept until the next boot" in played.stdout
    assert [key for key in node.labels if re.search("nvidia|gpunode|10de", key)] == []
    assert node.container_id(pod) == container
    node.wait_for_gpus(0)

    node.restart_container(pod)
    assert len(node.gpu_nodes_in(pod)) == 4

    if needs_cdi:
        node.delete_pods()
        eventually("the pod's sandbox to end", lambda: "RUNNING" not in node.vm.output(LIST_TASKS))
        play("reset")
    assert differences_from_the_original(node) == ([], ["/run/gpunode-pods"])
    assert "changed=0" in play("reset").text


def test_check_shows_the_fleet_with_a_row_for_an_unreachable_host(node, tmp_path):
    saved = tmp_path / "fleet.json"

    played = play("check", *with_unreachable_host(tmp_path), gpunode_check_json=str(saved))

    assert re.search(r"1  fault +gpu-1\n", played.stdout), played.stdout
    assert re.search(r"1  unreachable +gpu-2\n", played.stdout)
    report = json.loads(saved.read_text())["hosts"]["gpu-1"]
    assert report["first_broken"] == "agent"
    assert differences_from_the_original(node) == ([], [])


@pytest.mark.slow
def test_check_mode_shows_the_changes_and_makes_none(node):
    install_toolkit(node)

    played = play("site", "--check", "--diff", gpunode_verify_runtime_class="nvidia")

    assert "+fs.inotify.max_user_instances" in played.stdout
    assert f'+BinaryName = "{TOOLKIT}"' in re.sub(r"\+ +", "+", played.stdout)
    assert "Would restart containerd.service" in played.stdout
    assert "Would install gpunode" in played.stdout
    assert differences_from_the_original(node) == ([], [TOOLKIT])
    assert node.cluster.get(RUNTIME_CLASSES)["items"] == []


@pytest.mark.slow
def test_a_bad_first_configuration_is_named_before_any_change():
    played = play_and_fail("site", gpunode_agent_config={"simulat": "h100x8"})

    assert "did you mean simulate?" in played.stdout
    assert "changed=0" in played.stdout


@pytest.mark.slow
def test_a_config_that_breaks_containerd_is_rolled_back(node):
    install_toolkit(node)
    pod, before = node.start_pod(gpus=0), node.vm.read(CONFIG)
    container = node.container_id(pod)
    # Our edit is sound, so this containerd is made to refuse it.
    drop_in = "/run/systemd/system/containerd.service.d/refuse.conf"
    node.vm.write(drop_in, "[Service]\nExecStartPre=/bin/sh -c '! grep -r nvidia /etc/containerd'")
    node.vm.shell("systemctl daemon-reload")
    played = play_and_fail("site", "--tags=runtime")
    node.vm.shell(f"rm {drop_in}; systemctl daemon-reload")

    assert "rolled back" in played.stdout
    assert node.vm.read(CONFIG) == before
    assert differences_from_the_original(node) == ([], [TOOLKIT])
    assert re.search(r"grpc\.v1 +cri +\S+ +ok", node.vm.output("ctr plugins list"))
    assert node.container_id(pod) == container


@pytest.mark.slow
def test_a_runtime_handler_is_added_under_a_running_pod_and_reset_removes_it(node):
    install_toolkit(node)
    pod = node.start_pod(gpus=0)
    container = node.container_id(pod)
    containerd, kubelet = (node.unit(name, "InvocationID") for name in ("containerd", "kubelet"))

    played = play(
        "site",
        gpunode_verify_runtime_class="nvidia",
        gpunode_verify_pod_image=POD_IMAGE,
        gpunode_verify_pod_command=["/bin/busybox", "ls", "/dev/nvidiactl"],
        gpunode_verify_pod_spec={"hostNetwork": True},
    )

    assert "About to restart containerd.service" in played.stdout
    assert node.unit("containerd", "InvocationID") != containerd
    assert node.unit("kubelet", "InvocationID") == kubelet
    assert node.container_id(pod) == container
    assert "null" in node.in_pod(pod, "ls /dev")
    assert node.cluster.get(f"{RUNTIME_CLASSES}/nvidia")["handler"] == "nvidia"
    assert "--systemd-cgroup create" in node.vm.read(HANDLER_LOG)

    assert "changed=0" in play("site", "--tags=runtime").stdout
    pod = node.start_pod(gpus=0, runtimeClassName="nvidia")
    assert (
        f"restart in default/{pod}" in node.vm.shell("gpunode runtime revert", check=False).stderr
    )
    node.delete_pods()
    eventually(
        "the runtime to forget the pod",
        lambda: node.vm.shell("gpunode runtime revert --dry-run", check=False).returncode == 0,
    )

    play("reset", "--tags=runtime,verify")

    gone, new = differences_from_the_original(node)
    assert [line for line in gone + new if "/etc/containerd" in line] == []
    assert node.cluster.get(RUNTIME_CLASSES)["items"] == []
