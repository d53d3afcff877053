"""Which pods hold which devices, as kubelet tells it. It needs no API server.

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
from gpunode.model import Holding

if TYPE_CHECKING:
    from gpunode.plugin.api.podresources_grpc import PodResourcesListerStub

log = logging.getLogger(__name__)

T = TypeVar("T")
SOCKET = "pod-resources/kubelet.sock"
DEADLINE = 3


async def list_pods(root: Root, clock: Clock) -> dict[str, list[Holding]] | None:
    """Every pod of the node, as namespace/name. None if kubelet does not say."""
    from gpunode.plugin.api.podresources_pb2 import ListPodResourcesRequest

    reply = await _ask(root, clock, lambda stub: stub.List(ListPodResourcesRequest()))
    if reply is None:
        return None
    return {
        name: [
            Holding(devices.resource_name, each, name, is_admitted=True, container=container.name)
            for container in pod.containers
            for devices in container.devices
            for each in devices.device_ids
        ]
        for pod in reply.pod_resources
        for name in [f"{pod.namespace}/{pod.name}"]
    }


async def list_holdings(root: Root, clock: Clock) -> list[Holding] | None:
    pods = await list_pods(root, clock)
    return None if pods is None else [each for held in pods.values() for each in held]


async def list_advertised(root: Root, clock: Clock) -> dict[str, set[str]] | None:
    """The healthy device IDs of every plugin, by resource. None if kubelet does not say."""
    from gpunode.plugin.api.podresources_pb2 import AllocatableResourcesRequest

    request = AllocatableResourcesRequest()
    reply = await _ask(root, clock, lambda stub: stub.GetAllocatableResources(request))
    if reply is None:
        return None
    advertised: dict[str, set[str]] = {}
    for each in reply.devices:
        advertised.setdefault(each.resource_name, set()).update(each.device_ids)
    return advertised


async def _ask(
    root: Root, clock: Clock, call: Callable[["PodResourcesListerStub"], Awaitable[T]]
) -> T | None:
    from grpclib.client import Channel

    from gpunode.plugin.api.podresources_grpc import PodResourcesListerStub

    async def ask() -> T:
        path = f"{DEFAULT_ROOT_DIRECTORY}/{SOCKET}"
        if not root.exists(path):
            path = f"{(await in_thread(partial(find_kubelet, root))).root_directory}/{SOCKET}"
        async with Channel(path=str(root.path(path))) as channel:
            return await call(PodResourcesListerStub(channel))

    try:
        return await clock.within(DEADLINE, ask())
    except Exception as error:  # When the peer dies mid-call grpclib raises all sorts.
        log.debug("kubelet's pod-resources API gave no answer: %s", describe(error))
        return None
