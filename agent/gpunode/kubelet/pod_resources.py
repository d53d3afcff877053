"""A client of kubelet's pod-resources API, which needs no API server.

gRPC is imported late, since the agent loads it while its workers start.
"""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from gpunode.base.clock import Clock
from gpunode.base.errors import describe
from gpunode.base.root import Root
from gpunode.base.tasks import in_thread
from gpunode.host.kubelet import DEFAULT_ROOT_DIRECTORY, find_kubelet
from gpunode.model import Allocation

if TYPE_CHECKING:
    from gpunode.kubelet.api.podresources_grpc import PodResourcesListerStub

log = logging.getLogger(__name__)

T = TypeVar("T")
SOCKET = "pod-resources/kubelet.sock"
DEADLINE = 3


class PodResourcesClient:
    """Each call returns None if kubelet gives no answer."""

    def __init__(self, root: Root, clock: Clock) -> None:
        self._root = root
        self._clock = clock
        self.socket = root.path(f"{DEFAULT_ROOT_DIRECTORY}/{SOCKET}")
        # Whether anything listened on the socket at the last call.
        self.was_listening = False

    async def locate(self) -> None:
        """Finds the socket, which moves with kubelet's --root-dir."""
        path = f"{DEFAULT_ROOT_DIRECTORY}/{SOCKET}"
        if not self._root.exists(path):
            path = f"{(await in_thread(partial(find_kubelet, self._root))).root_directory}/{SOCKET}"
        self.socket = self._root.path(path)

    async def list_pods(self) -> dict[str, list[Allocation]] | None:
        """Returns every pod's allocations, by namespace/name.

        The call also makes kubelet free the devices of the pods that have ended.
        """
        from gpunode.kubelet.api.podresources_pb2 import ListPodResourcesRequest

        reply = await self._ask(lambda stub: stub.List(ListPodResourcesRequest()))
        if reply is None:
            return None
        return {
            name: [
                Allocation(devices.resource_name, device_id, name, container.name, is_listed=True)
                for container in pod.containers
                for devices in container.devices
                for device_id in devices.device_ids
            ]
            for pod in reply.pod_resources
            for name in [f"{pod.namespace}/{pod.name}"]
        }

    async def list_advertised(self) -> dict[str, set[str]] | None:
        """Returns the healthy device IDs of every plugin, by resource."""
        from gpunode.kubelet.api.podresources_pb2 import AllocatableResourcesRequest

        request = AllocatableResourcesRequest()
        reply = await self._ask(lambda stub: stub.GetAllocatableResources(request))
        if reply is None:
            return None
        advertised: dict[str, set[str]] = {}
        for devices in reply.devices:
            advertised.setdefault(devices.resource_name, set()).update(devices.device_ids)
        return advertised

    async def _ask(self, call: Callable[["PodResourcesListerStub"], Awaitable[T]]) -> T | None:
        from grpclib.client import Channel

        from gpunode.kubelet.api.podresources_grpc import PodResourcesListerStub

        async def ask() -> T:
            async with Channel(path=str(self.socket)) as channel:
                return await call(PodResourcesListerStub(channel))

        try:
            reply = await self._clock.within(DEADLINE, ask())
        except Exception as error:  # When the peer dies mid-call grpclib raises all sorts.
            log.debug("kubelet's pod-resources API gave no answer: %s", describe(error))
            self.was_listening = not isinstance(error, ConnectionRefusedError | FileNotFoundError)
            return None
        self.was_listening = True
        return reply
