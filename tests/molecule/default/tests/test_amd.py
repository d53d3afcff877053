"""An AMD virtual function, on a host that has run out of inotify."""

import pytest

from lab.node import CONFIG, eventually, problems
from lab.playbooks import play

pytestmark = pytest.mark.slow
RESOURCE = "amd.com/gpu"
EXHAUST_INOTIFY = """
import ctypes, signal
while ctypes.CDLL(None).inotify_init() >= 0:
    pass
open("/run/exhaust.full", "w").close()
signal.pause()
"""


@pytest.fixture
def _inotify_is_exhausted(node):
    node.vm.write(CONFIG, "simulate: mi300x-vf\n")
    node.vm.write("/run/exhaust.py", EXHAUST_INOTIFY)
    node.vm.shell("""
        systemctl stop gpunode
        echo 128 >/proc/sys/fs/inotify/max_user_instances
        systemd-run --unit exhaust python3 /run/exhaust.py
    """)
    eventually(
        "the limit", lambda: not node.vm.shell("test -e /run/exhaust.full", check=False).returncode
    )
    node.vm.shell("systemctl start gpunode")


@pytest.mark.usefixtures("_inotify_is_exhausted")
def test_it_serves_without_inotify_until_site_yml_raises_the_limit(node):
    node.wait_for_gpus(2, RESOURCE)
    assert [*problems(node.status())] == ["limits.inotify_instances"]
    assert node.labels["feature.node.kubernetes.io/amd-vgpu"] == "true"
    assert node.labels["amd.com/gpu.product-name"] == "AMD_Instinct_MI300X_VF"

    pod = node.start_pod(gpus=1, resource=RESOURCE)
    container = node.container_id(pod)
    assert node.in_pod(pod, "ls /dev/dri").split() == ["card1", "renderD128"]
    # No driver stands behind a simulated node. Getting that far proves that the cgroup let us by.
    assert "No such device" in node.in_pod(pod, "cat /dev/kfd")
    findings = {finding["id"]: finding["seen"] for finding in node.doctor()["findings"]}
    assert "of 128 (fs.inotify.max_user_instances): python3" in findings["limits.inotify_instances"]

    play("site", gpunode_agent_config={"simulate": "mi300x-vf"})

    node.wait_for_status("inotify", lambda status: not problems(status))
    assert node.container_id(pod) == container
