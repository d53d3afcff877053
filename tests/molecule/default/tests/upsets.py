"""Runs in the VM: upsets the installed agent, and prints how long each recovery took."""

import asyncio
import json
import shutil
import socket
import sys
import time
from pathlib import Path

sys.path.insert(0, "/usr/lib/gpunode")

from gpunode.base.root import Root
from gpunode.sim.kubelet import StandInKubelet

DIRECTORY = Path("/var/lib/kubelet/device-plugins")
RESOURCE = "nvidia.com/gpu"


async def seconds_until_listed(kubelet):
    started, before = time.monotonic(), kubelet.devices.value
    listed = kubelet.devices.until(lambda now: now is not before and now.get(RESOURCE))
    await asyncio.wait_for(listed, 120)
    return round(time.monotonic() - started, 2)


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
