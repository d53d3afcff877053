"""The roles as an installed collection, and when they must refuse."""

import pytest

from lab.image import POD_IMAGE
from lab.node import PODS, eventually

pytestmark = pytest.mark.slow


def test_the_collection_applies_a_setting_without_a_restart_and_lowers_no_limit(node, site):
    pid = node.unit("gpunode", "MainPID")
    node.vm.shell("sysctl fs.inotify.max_user_watches=2000000")

    played = site(
        "--tags=kernel,agent",
        gpunode_agent_config={"simulate": "h100x8", "metrics": {"listen": ":9402"}},
    )

    assert played.returncode == 0, played.stdout
    assert node.status()["metrics"]["address"] == ":9402"
    assert node.unit("gpunode", "MainPID") == pid
    assert node.vm.output("sysctl --values fs.inotify.max_user_watches") == "2000000"
    assert "max_user_watches = 2000000" in node.vm.read("/etc/sysctl.d/90-gpunode.conf")


def test_a_mistyped_setting_never_reaches_the_host(node, site):
    before = node.vm.read("/etc/gpunode/config.yaml")

    played = site(
        "--tags=agent", gpunode_agent_config={"simulate": "h100x8", "metric": {"enabled": False}}
    )

    assert played.returncode != 0
    assert "did you mean metrics?" in played.stdout
    assert node.vm.read("/etc/gpunode/config.yaml") == before


def test_an_unsupported_distribution_is_refused_before_any_change(node, site):
    files = "/usr/lib/os-release /etc/debian_version"
    node.vm.shell(f"sed -E -i.real 's/\\<1[23]\\>/11/' {files}")
    try:
        played = site()
    finally:
        node.vm.shell(f"for file in {files}; do mv $file.real $file; done")

    assert "This host runs Debian 11" in played.stdout
    assert "changed=0" in played.stdout
    assert played.returncode != 0


def test_a_setting_that_needs_a_restart_is_announced(node, site):
    played = site("--tags=agent", gpunode_agent_config={"simulate": "t4"})

    assert "About to restart gpunode.service" in played.stdout
    assert [gpu["product"] for gpu in node.status()["gpus"]] == ["Tesla T4"]
    node.vm.write("/etc/gpunode/config.yaml", "simulate: h100x8\n")
    node.vm.shell("systemctl restart gpunode")


def test_an_old_driver_and_too_few_gpus_stop_the_play_before_any_change(node, site):
    played = site(gpunode_driver_minimum_version="570", gpunode_driver_expected_gpus=9)

    assert played.returncode != 0
    assert "the nvidia driver is 550.163.01, and at least 570 is wanted" in played.stdout
    assert "8 GPUs for this host, of 9 expected" in played.stdout
    assert "changed=0" in played.stdout


def test_an_installed_gpu_daemonset_stops_the_play_before_any_change(node, site):
    daemonsets, labels = "/apis/apps/v1/namespaces/default/daemonsets", {"app": "driver"}
    pod = {
        "nodeSelector": {"nvidia.com/gpu.deploy.driver": "true"},
        "containers": [{"name": "main", "image": "lab.invalid/nvidia/driver:1"}],
    }
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    node.cluster.request("POST", daemonsets, {"metadata": {"name": "theirs"}, "spec": spec})
    try:
        played = site()
    finally:
        node.cluster.request("DELETE", daemonsets)

    assert played.returncode != 0
    assert "the DaemonSet default/theirs follows our labels" in played.stdout
    assert "changed=0" in played.stdout


def test_a_test_pod_that_fails_is_shown_and_deleted(node, playbook):
    played = playbook(
        "verify",
        gpunode_verify_timeout=300,
        gpunode_verify_pod_image=POD_IMAGE,
        gpunode_verify_pod_command=["/bin/busybox", "cat", "/dev/nvidiactl"],
        gpunode_verify_pod_spec={"hostNetwork": True},
    )

    assert played.returncode != 0
    assert "No such device" in played.stdout
    eventually("the pod to go", lambda: not node.cluster.get(PODS)["items"])


def test_a_missing_driver_fails_the_play_in_the_doctors_words(node, site):
    node.vm.shell("gpunode simulate no-driver")
    try:
        played = site("--tags=driver")
    finally:
        node.vm.shell("gpunode simulate clear")

    assert played.returncode != 0
    assert "driver.module_missing: kernel" in played.stdout
    node.wait_until_served()


def test_a_stopped_kubelet_fails_the_play_in_the_agents_words(node, site):
    node.vm.shell("systemctl stop kubelet")
    try:
        played = site("--tags=verify", gpunode_verify_timeout=0)
    finally:
        node.vm.shell("systemctl start kubelet")

    assert played.returncode != 0
    assert "nvidia.com/gpu waits for kubelet" in played.stdout
    node.wait_until_served()


def test_a_node_whose_gpus_are_all_lost_does_not_verify(node, site):
    node.vm.shell("gpunode simulate lost")
    try:
        node.wait_for_gpus(0)
        played = site("--tags=verify", gpunode_verify_timeout=0)
    finally:
        node.vm.shell("gpunode simulate clear")

    assert played.returncode != 0
    assert "0 healthy here" in played.stdout
    node.wait_until_served()
