"""The package on real apt and dpkg."""

import re

import pytest

from helpers.libraries import build_minimal_nvml
from lab.node import CONFIG
from lab.package import next_release, package
from lab.snapshots import BARE

LAST_RELOAD = "systemctl show --property=UnitsLoadTimestampMonotonic"
EDITED = "# Edited by hand.\nsimulate: h100x8\n"


@pytest.fixture(autouse=True)
def _kubelet_and_containerd_are_left_alone(node):
    def fingerprint():
        return node.vm.output("""
            systemctl show --property=InvocationID kubelet containerd
            find /etc/containerd -type f -exec sha256sum {} +
        """)

    before = fingerprint()
    yield
    assert fingerprint() == before


@pytest.mark.slow
def test_an_upgrade_keeps_the_edited_config_and_the_running_pod(node, tmp_path):
    node.vm.write(CONFIG, EDITED)
    node.vm.write("/tmp/next.deb", next_release(tmp_path).read_bytes())
    pod = node.start_pod(gpus=2)
    container, pid = node.container_id(pod), node.unit("gpunode", "MainPID")

    # With no input, a question from dpkg would fail the upgrade.
    node.vm.shell("apt-get install --yes /tmp/next.deb </dev/null")

    assert node.vm.output("dpkg-query --show gpunode").endswith("+next")
    assert node.vm.read(CONFIG) == EDITED
    assert node.unit("gpunode", "MainPID") not in ("0", pid)
    node.wait_until_served()
    assert node.container_id(pod) == container
    assert "No such device" in node.in_pod(pod, "cat /dev/nvidiactl")


@pytest.mark.slow
def test_apt_refuses_to_reload_systemd_under_a_container_that_would_lose_its_gpus(node, tmp_path):
    node.vm.write("/tmp/next.deb", next_release(tmp_path).read_bytes())
    install = "dpkg --unpack /tmp/next.deb"
    node.vm.shell("""
        systemd-run --scope --unit hooked --property DevicePolicy=strict setsid -f sleep 600 \\
            </dev/null >/dev/null 2>&1
    """)
    loaded = node.vm.output(LAST_RELOAD)
    refused = node.vm.shell(install, check=False)
    assert node.vm.output(LAST_RELOAD) == loaded
    assert not node.vm.output("dpkg-query --show gpunode").endswith("+next")
    node.vm.shell(f"GPUNODE_ALLOW_RELOAD=1 {install}; dpkg --configure gpunode")
    assert node.vm.output(LAST_RELOAD) != loaded
    node.vm.shell("systemctl stop hooked.scope")

    assert re.search(r"containers of sleep \(pid \d+\)\. .*GPUNODE_ALLOW_RELOAD=1", refused.stderr)
    node.wait_until_served()


def test_removal_withdraws_the_gpus_and_keeps_the_config_and_the_running_pod(node):
    node.vm.write(CONFIG, EDITED)
    pod = node.start_pod(gpus=1)
    container = node.container_id(pod)

    node.vm.shell("apt-get remove --yes gpunode")

    node.wait_for_gpus(0)
    for unit in ("gpunode", "gpunode-prepare.target"):
        assert node.unit(unit, "ActiveState") == "inactive"
    assert node.vm.read(CONFIG) == EDITED
    assert node.container_id(pod) == container
    assert "No such device" in node.in_pod(pod, "cat /dev/nvidiactl")


def test_a_purge_with_no_gpu_allocated_leaves_nothing_of_the_package(node):
    node.start_pod(gpus=1)
    node.delete_pods()
    node.vm.shell("apt-get remove --yes gpunode")
    node.wait_for_gpus(0)
    # Kubelet would write its checkpoint again when a stopped plugin's five minutes of grace end.
    node.vm.shell("""
        systemctl kill --signal=STOP kubelet
        trap 'systemctl kill --signal=CONT kubelet' EXIT
        rm /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint
        rm -f /run/gpunode/allocations.json
        apt-get purge --yes gpunode python3-systemd python3-yaml
    """)

    left = node.vm.output("find /dev /etc /run /usr /var/lib -name '*gpunode*' | sort").split()
    of_the_roles = "modules-load.d|sysctl.d|service.d|/var/lib/gpunode|nvidia"
    assert "/etc/sysctl.d/90-gpunode.conf" in left
    assert [path for path in left if not re.search(of_the_roles, path)] == []


@pytest.mark.starts_from(BARE)
def test_apt_install_alone_advertises_the_gpus_of_the_installed_library(node, tmp_path):
    node.vm.write("/usr/lib/libnvidia-ml.so.1", build_minimal_nvml(tmp_path).read_bytes())
    node.vm.write(f"/tmp/{package().name}", package().read_bytes())

    node.vm.shell(f"ldconfig; cd /tmp; apt install --yes ./{package().name}")

    node.wait_until_served(count=2)
    node.wait_for_status("the labels", lambda status: status["node"]["labels_published"])
    assert node.unit("gpunode", "UnitFileState") == "enabled"
    assert node.labels["nvidia.com/gpu.count"] == "2"
    assert "gpunode/simulated" not in node.labels
    # It exits with 1, since this library has no events and no CUDA beside it.
    assert "2 of 2 healthy" in node.vm.shell("gpunode status", check=False).stdout
    complete = "_GPUNODE_COMPLETE=bash_complete COMP_WORDS='gpunode st' COMP_CWORD=1 gpunode"
    assert node.vm.output(complete) == "plain,status"
