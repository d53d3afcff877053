"""Runs in the VM: disconnects the installed agent from kubelet in several ways.

It prints how long each recovery took.
"""

import asyncio
import json
import shutil
import socket
import sys
import time
from pathlib import Path

sys.path.insert(0, "/usr/lib/gpunode")

from gpunode.sim.kubelet import StandInKubelet
from gpunode.util.root import Root

DIRECTORY = Path("/var/lib/kubelet/device-plugins")
RESOURCE = "nvidia.com/gpu"


def cpu_ticks():
    """Returns the idle and the total ticks of all CPUs since the boot."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[3], sum(ticks)


async def wait_until_idle():
    """Waits out one-off work, such as the check of containerd after the first registration.

    It takes seconds on an emulated CPU, and they would count towards the next recovery.
    """
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        idle_before, total_before = cpu_ticks()
        await asyncio.sleep(1)
        idle, total = cpu_ticks()
        if idle - idle_before > 0.75 * (total - total_before):
            return
    raise TimeoutError("the VM's CPUs were busy for 120 s")


async def seconds_until_listed(kubelet):
    started, before = time.monotonic(), kubelet.devices.value
    listed = kubelet.devices.until(lambda now: now is not before and now.get(RESOURCE))
    await asyncio.wait_for(listed, 120)
    seconds = round(time.monotonic() - started, 2)
    await wait_until_idle()
    return seconds


async def main():
    seconds = {}
    async with StandInKubelet(Root()) as kubelet:
        await seconds_until_listed(kubelet)
    async with StandInKubelet(Root()) as kubelet:
        seconds["kubelet restarted"] = await seconds_until_listed(kubelet)
        next(DIRECTORY.glob("gpunode-*.sock")).unlink()
        seconds["socket deleted"] = await seconds_until_listed(kubelet)
        kubelet.drop_streams()
        seconds["stream dropped"] = await seconds_until_listed(kubelet)

    shutil.rmtree(DIRECTORY, ignore_errors=True)
    await asyncio.sleep(2)  # An outage long enough for the agent's retries to slow down.
    async with StandInKubelet(Root()) as kubelet:
        seconds["directory made again"] = await seconds_until_listed(kubelet)

    (DIRECTORY / "kubelet.sock").unlink(missing_ok=True)
    bound = socket.socket(socket.AF_UNIX)
    bound.bind(str(DIRECTORY / "kubelet.sock"))
    await asyncio.sleep(2)
    async with StandInKubelet(Root(), bound) as kubelet:
        seconds["bound, then listening"] = await seconds_until_listed(kubelet)
    print(json.dumps(seconds))


asyncio.run(main())
