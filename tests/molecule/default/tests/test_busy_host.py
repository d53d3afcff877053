"""The agent on a node whose pods use every CPU."""

import json

import pytest

from lab.image import POD_IMAGE

SLICE = "/sys/fs/cgroup/gpunode.slice"
PODS_WEIGHT = "/sys/fs/cgroup/kubepods.slice/cpu.weight"
BUSY_LOOPS = "for i in $(/bin/busybox seq 32); do (while :; do :; done) & done; wait"
LOAD_SECONDS = 600
# What kubelet gives kubepods on 32 cores. On the lab's two, it is less than system.slice has.
LARGE_HOST_WEIGHT = 1250


def test_the_kernel_has_the_weights_and_the_memory_protection_of_our_slice(node):
    assert node.unit("gpunode", "ControlGroup") == "/gpunode.slice/gpunode.service"
    assert node.vm.output(f"cat {SLICE}/cpu.weight") == "10000"
    assert node.unit("gpunode.slice", "IOWeight") == "1000"
    protected = node.vm.output(f"cat {SLICE}/memory.min {SLICE}/gpunode.service/memory.min")
    assert protected.split() == [str(256 << 20)] * 2
    assert node.unit("gpunode-checkup", "Slice") == "system.slice"


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_ten_minutes_of_full_load_withdraw_nothing_and_a_real_hang_is_still_found(node):
    def withdrawals():
        events = json.loads(node.vm.output("gpunode events --json"))
        return [event["number"] for event in events if event["kind"] == "fault"]

    def unhealthy(status):
        return [gpu["index"] for gpu in status["gpus"] if not gpu["healthy"]]

    node.wait_until_served()
    pid = node.unit("gpunode", "MainPID")
    container = {"name": "main", "image": POD_IMAGE, "imagePullPolicy": "Never"}
    container["command"] = ["/bin/busybox", "sh", "-c", BUSY_LOOPS]
    container["resources"] = {"requests": {"cpu": "500m"}}
    for _ in range(2):
        node.start_pod(gpus=0, containers=[container])

    script = f"""
        weight=$(cat {PODS_WEIGHT}); trap 'echo $weight >{PODS_WEIGHT}' EXIT
        echo {LARGE_HOST_WEIGHT} >{PODS_WEIGHT}
        head -n 1 /proc/stat; sleep {LOAD_SECONDS}; head -n 1 /proc/stat
    """
    lines = node.vm.shell(script, timeout=LOAD_SECONDS + 300).stdout.splitlines()

    before, after = ([int(ticks) for ticks in line.split()[1:]] for line in lines)
    idle, total = after[3] - before[3], sum(after) - sum(before)
    assert idle < total / 100
    assert withdrawals() == []
    assert (unhealthy(node.status()), node.unit("gpunode", "MainPID")) == ([], pid)

    node.vm.shell("gpunode simulate hang --gpu 3")
    status = node.wait_for_status("GPU 3 alone to be withdrawn", lambda s: unhealthy(s) == [3])
    assert "it does not answer" in json.dumps(status["problems"])
    node.wait_for_gpus(7)
