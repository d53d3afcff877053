"""A stand-in for kubelet's device manager, which accepts plugin registrations and admits pods."""

import asyncio
import contextlib
import socket
from collections.abc import Mapping, Sequence

from grpclib import GRPCError, Status
from grpclib.client import Channel
from grpclib.exceptions import StreamTerminatedError
from grpclib.server import Server, Stream

from gpunode.kubelet import PLUGIN_DIRECTORY, pod_resources
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.kubelet.api import podresources_pb2 as pod_api
from gpunode.kubelet.api.deviceplugin_grpc import DevicePluginStub, RegistrationBase
from gpunode.kubelet.api.podresources_grpc import PodResourcesListerBase
from gpunode.kubelet.layouts import DEFAULT_ROOT_DIRECTORY
from gpunode.kubelet.sockets import KUBELET_SOCKET
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.tasks import cancel
from gpunode.util.watchable import Watchable


class PodResources(PodResourcesListerBase):
    """The pod resources API. It lists the admitted pods as default/pod-1, default/pod-2, etc."""

    def __init__(self) -> None:
        self.devices: set[str] = set()
        self._list = pod_api.ListPodResourcesResponse()

    def add(self, resource: str, device_ids: Sequence[str]) -> None:
        self.devices.update(device_ids)
        name = f"pod-{len(self._list.pod_resources) + 1}"
        pod = self._list.pod_resources.add(namespace="default", name=name)
        pod.containers.add(name="main").devices.add(resource_name=resource, device_ids=device_ids)

    async def List(
        self, stream: Stream[pod_api.ListPodResourcesRequest, pod_api.ListPodResourcesResponse]
    ) -> None:
        await stream.recv_message()
        await stream.send_message(self._list)

    async def GetAllocatableResources(
        self,
        stream: Stream[pod_api.AllocatableResourcesRequest, pod_api.AllocatableResourcesResponse],
    ) -> None:
        raise GRPCError(Status.UNIMPLEMENTED)


class StandInKubelet(RegistrationBase):
    """Serves kubelet's sockets under a root, and watches each plugin that registers."""

    def __init__(self, root: Root, bound: socket.socket | None = None) -> None:
        """`bound` is kubelet's socket, if the caller has bound it and it is not yet listening."""
        # The latest device list of each registered resource.
        self.devices = Watchable[Mapping[str, list[api.Device]]]({})
        self._directory = root.path(PLUGIN_DIRECTORY)
        self._bound = bound
        self._plugins: dict[str, DevicePluginStub] = {}
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._pods = PodResources()
        self._pod_socket = root.path(f"{DEFAULT_ROOT_DIRECTORY}/{pod_resources.SOCKET}")

    async def __aenter__(self) -> "StandInKubelet":
        self._server = Server([self])
        await self._server.start(sock=self._bound or self._bind())
        self._pod_socket.parent.mkdir(exist_ok=True)
        self._pod_server = Server([self._pods])
        await self._pod_server.start(path=str(self._pod_socket))
        return self

    async def __aexit__(self, *_error: object) -> None:
        self._server.close()
        self._pod_server.close()
        await cancel(*self._watches.values())

    def drop_streams(self) -> None:
        for watch in self._watches.values():
            watch.cancel()

    @property
    def allocated(self) -> frozenset[str]:
        """The IDs of the devices that are allocated to admitted pods."""
        return frozenset(self._pods.devices)

    def allocatable(self, resource: str) -> list[str]:
        devices = self.devices.value.get(resource, [])
        return [device.id for device in devices if device.health == "Healthy"]

    async def admit(self, resource: str, count: int) -> api.ContainerAllocateResponse:
        """Admits a one-container pod as kubelet does: GetPreferredAllocation, then Allocate."""
        free = [device for device in self.allocatable(resource) if device not in self._pods.devices]
        if len(free) < count:
            raise GpunodeError(
                f"{resource}: the pod requests {count}, but only {len(free)} are free"
            )
        plugin = self._plugins[resource]
        preference = api.PreferredAllocationRequest()
        preference.container_requests.add(available_device_ids=free, allocation_size=count)
        [preferred] = (await plugin.GetPreferredAllocation(preference)).container_responses
        chosen = sorted(free, key=lambda device_id: device_id not in preferred.device_ids)[:count]

        request = api.AllocateRequest()
        request.container_requests.add(device_ids=chosen)
        response = await plugin.Allocate(request)
        self._pods.add(resource, chosen)
        return response.container_responses[0]

    async def Register(self, stream: Stream[api.RegisterRequest, api.Empty]) -> None:
        request = await stream.recv_message() or api.RegisterRequest()
        if earlier := self._watches.get(request.resource_name):
            await cancel(earlier)
        self._watches[request.resource_name] = asyncio.create_task(self._watch(request))
        await stream.send_message(api.Empty())

    def _bind(self) -> socket.socket:
        self._directory.mkdir(parents=True, exist_ok=True)
        for stale in self._directory.glob("*.sock"):
            stale.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._directory / KUBELET_SOCKET))
        return listener

    async def _watch(self, request: api.RegisterRequest) -> None:
        resource = request.resource_name
        try:
            with contextlib.suppress(OSError, GRPCError, StreamTerminatedError):
                async with Channel(path=str(self._directory / request.endpoint)) as channel:
                    plugin = self._plugins[resource] = DevicePluginStub(channel)
                    await plugin.GetDevicePluginOptions(api.Empty())
                    async with plugin.ListAndWatch.open() as stream:
                        await stream.send_message(api.Empty(), end=True)
                        async for response in stream:
                            self.devices.set(
                                {**self.devices.value, resource: list(response.devices)}
                            )
        finally:
            self.devices.set({**self.devices.value, resource: []})
