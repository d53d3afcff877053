"""The roles as an installed collection, and when they must refuse."""

import pytest


def test_the_collection_applies_a_setting_without_a_restart_and_lowers_no_limit(node, site):
    pid = node.unit("gpunode", "MainPID")
    node.vm.shell("sysctl fs.inotify.max_user_watches=2000000")

    played = site(gpunode_agent_config={"simulate": "h100x8", "metrics": {"listen": ":9402"}})

    assert played.returncode == 0, played.stdout
    assert node.status()["metrics"]["address"] == ":9402"
    assert node.unit("gpunode", "MainPID") == pid
    assert node.vm.output("sysctl --values fs.inotify.max_user_watches") == "2000000"
    assert "max_user_watches = 2000000" in node.vm.read("/etc/sysctl.d/90-gpunode.conf")


@pytest.mark.slow
def test_a_mistyped_setting_never_reaches_the_host(node, site):
    before = node.vm.read("/etc/gpunode/config.yaml")

    played = site(
        "--tags=agent", gpunode_agent_config={"simulate": "h100x8", "metric": {"enabled": False}}
    )

    assert played.returncode != 0
    assert "did you mean metrics?" in played.stdout
    assert node.vm.read("/etc/gpunode/config.yaml") == before


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_old_driver_is_named_after_a_restart_for_another_profile(node, site):
    played = site(
        "--tags=agent,driver",
        gpunode_agent_config={"simulate": "t4"},
        gpunode_driver_minimum_version="570",
    )

    assert played.returncode != 0
    assert "The nvidia driver is 550.163.01" in played.stdout
    assert [gpu["product"] for gpu in node.status()["gpus"]] == ["Tesla T4"]


@pytest.mark.slow
def test_a_missing_driver_fails_the_play_in_the_agents_words(node, site):
    node.vm.shell("gpunode simulate no-driver")
    try:
        played = site("--tags=agent,driver")
    finally:
        node.vm.shell("gpunode simulate clear")

    assert played.returncode != 0
    assert "the nvidia module is not loaded" in played.stdout
    node.wait_until_served()


@pytest.mark.slow
def test_a_stopped_kubelet_fails_the_play_in_the_agents_words(node, site):
    node.vm.shell("systemctl stop kubelet")
    try:
        played = site("--tags=verify", gpunode_verify_timeout=0)
    finally:
        node.vm.shell("systemctl start kubelet")

    assert played.returncode != 0
    assert "nvidia.com/gpu waits for kubelet" in played.stdout
    node.wait_until_served()


@pytest.mark.slow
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
