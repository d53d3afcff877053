"""The roles as an installed collection, and when they must refuse."""

import pytest

from lab.image import POD_IMAGE
from lab.node import PODS, eventually
from lab.playbooks import play, play_and_fail


@pytest.mark.slow
def test_the_collection_applies_a_setting_without_a_restart_and_lowers_no_limit(node):
    pid = node.unit("gpunode", "MainPID")
    node.vm.shell("sysctl fs.inotify.max_user_watches=2000000")

    play(
        "site",
        "--tags=kernel,agent",
        gpunode_agent_config={"simulate": "h100x8", "metrics": {"listen": ":9402"}},
    )

    assert node.status()["metrics"]["address"] == ":9402"
    assert node.unit("gpunode", "MainPID") == pid
    assert node.vm.output("sysctl --values fs.inotify.max_user_watches") == "2000000"
    assert "max_user_watches = 2000000" in node.vm.read("/etc/sysctl.d/90-gpunode.conf")


@pytest.mark.slow
def test_a_mistyped_setting_never_reaches_the_host(node):
    before = node.vm.read("/etc/gpunode/config.yaml")

    played = play_and_fail(
        "site",
        "--tags=agent",
        gpunode_agent_config={"simulate": "h100x8", "metric": {"enabled": False}},
    )

    assert "did you mean metrics?" in played.text
    assert node.vm.read("/etc/gpunode/config.yaml") == before


@pytest.mark.slow
def test_an_unsupported_distribution_is_refused_before_any_change(node):
    files = "/usr/lib/os-release /etc/debian_version"
    node.vm.shell(f"sed -E -i --follow-symlinks 's/\\<1[23]\\>/11/' {files}")
    played = play_and_fail("site")

    assert "This host runs Debian 11" in played.text
    assert "changed=0" in played.text


@pytest.mark.slow
def test_a_setting_that_needs_a_restart_is_announced(node):
    played = play("site", "--tags=agent", gpunode_agent_config={"simulate": "t4"})

    assert "About to restart gpunode.service" in played.text
    assert [gpu["product"] for gpu in node.status()["gpus"]] == ["Tesla T4"]


@pytest.mark.slow
def test_an_old_driver_and_too_few_gpus_stop_the_play_before_any_change():
    played = play_and_fail(
        "site", gpunode_driver_minimum_version="570", gpunode_driver_expected_gpus=9
    )

    assert "the nvidia driver is 550.163.01, and at least 570 is required" in played.text
    assert "8 GPUs for this host, of 9 expected" in played.text
    assert "changed=0" in played.text


@pytest.mark.slow
def test_an_installed_gpu_daemonset_stops_the_play_before_any_change(node):
    daemonsets, labels = "/apis/apps/v1/namespaces/default/daemonsets", {"app": "driver"}
    pod = {
        "nodeSelector": {"nvidia.com/gpu.deploy.driver": "true"},
        "containers": [{"name": "main", "image": "lab.invalid/nvidia/driver:1"}],
    }
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    node.cluster.request("POST", daemonsets, {"metadata": {"name": "theirs"}, "spec": spec})
    played = play_and_fail("site")

    assert (
        "the DaemonSet default/theirs would select this node once gpunode labels it" in played.text
    )
    assert "changed=0" in played.text


def test_a_test_pod_that_fails_is_shown_and_deleted(node):
    played = play_and_fail(
        "verify",
        gpunode_verify_pod_image=POD_IMAGE,
        gpunode_verify_pod_command=["/bin/busybox", "cat", "/dev/nvidiactl"],
        gpunode_verify_pod_spec={"hostNetwork": True},
    )

    assert "No such device" in played.text
    eventually("the pod to go", lambda: not node.cluster.get(PODS)["items"])


@pytest.mark.slow
def test_a_missing_driver_fails_the_play_in_the_doctors_words(node):
    node.vm.shell("gpunode simulate no-driver")
    played = play_and_fail("site", "--tags=driver")

    assert "driver.module_missing: kernel" in played.text


@pytest.mark.slow
def test_a_stopped_kubelet_fails_the_play_in_the_agents_words(node):
    node.vm.shell("systemctl stop kubelet")
    played = play_and_fail("site", "--tags=verify", gpunode_verify_timeout=0)

    assert "nvidia.com/gpu is not registered, since kubelet does not answer" in played.text


@pytest.mark.slow
def test_a_node_whose_gpus_are_all_lost_does_not_verify(node):
    node.vm.shell("gpunode simulate lost")
    node.wait_for_gpus(0)
    played = play_and_fail("site", "--tags=verify", gpunode_verify_timeout=0)

    assert "0 healthy here" in played.text
