"""A device plugin that behaves as NVIDIA's does, for a migration to start from.

    python other_plugin.py DIRECTORY RESOURCE ID=DEVICE-NODE...

It has that plugin's socket and reply, registers only at its start and at kubelet's, and never
notices that its stream has ended.
"""

import asyncio
import signal
import sys
from pathlib import Path

from grpclib.client import Channel
from grpclib.server import Server

from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.kubelet.api.deviceplugin_grpc import DevicePluginBase, RegistrationStub
from gpunode.kubelet.sockets import identity


class Plugin(DevicePluginBase):
    def __init__(self, nodes):
        self.nodes = nodes

    async def GetDevicePluginOptions(self, stream):
        await stream.recv_message()
        await stream.send_message(api.DevicePluginOptions())

    async def ListAndWatch(self, stream):
        await stream.recv_message()
        print("a stream is open", flush=True)
        devices = [{"id": each, "health": "Healthy"} for each in self.nodes]
        await stream.send_message(api.ListAndWatchResponse(devices=devices))
        await asyncio.Event().wait()

    async def Allocate(self, stream):
        reply = api.AllocateResponse()
        for request in (await stream.recv_message()).container_requests:
            container = reply.container_responses.add()
            uuids = {each.partition("::")[0] for each in request.device_ids}
            container.envs["NVIDIA_VISIBLE_DEVICES"] = ",".join(sorted(uuids))
            for node in ("/dev/nvidiactl", *{self.nodes[each] for each in request.device_ids}):
                container.devices.add(container_path=node, host_path=node, permissions="rw")
        await stream.send_message(reply)

    async def GetPreferredAllocation(self, stream):
        raise NotImplementedError

    async def PreStartContainer(self, stream):
        raise NotImplementedError


async def serve(directory, resource, nodes):
    own, kubelet = (
        directory / f"nvidia-{resource.partition('/')[2]}.sock",
        directory / "kubelet.sock",
    )
    request = api.RegisterRequest(version="v1beta1", endpoint=own.name, resource_name=resource)
    try:
        while True:
            known, server = identity(kubelet), Server([Plugin(nodes)])
            await server.start(path=str(own))
            try:
                async with Channel(path=str(kubelet)) as channel:
                    await RegistrationStub(channel).Register(request)
            except OSError:
                known = "not yet"
            await asyncio.sleep(1)
            while identity(kubelet) == known:  # noqa: ASYNC110 (there is no event to wait on)
                await asyncio.sleep(1)
            server.close()
    finally:
        own.unlink(missing_ok=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    directory, resource, *devices = sys.argv[1:]
    asyncio.run(serve(Path(directory), resource, dict(each.split("=") for each in devices)))
