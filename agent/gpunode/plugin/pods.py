"""Which pods hold which devices, as kubelet tells it. It needs no API server."""

from functools import partial

from grpclib.client import Channel

from gpunode.base.clock import Clock
from gpunode.base.root import Root
from gpunode.base.tasks import in_thread
from gpunode.host.kubelet import DEFAULT_ROOT_DIRECTORY, find_kubelet
from gpunode.model import Holding
from gpunode.plugin.api import podresources_pb2 as api
from gpunode.plugin.api.podresources_grpc import PodResourcesListerStub

SOCKET = "pod-resources/kubelet.sock"
DEADLINE = 3


async def list_holdings(root: Root, clock: Clock) -> list[Holding] | None:
    """None if kubelet does not say."""
    try:
        reply = await clock.within(DEADLINE, _list(root))
    except Exception:  # When the peer dies mid-call grpclib raises all sorts.
        return None
    return [
        Holding(devices.resource_name, device_id, f"{pod.namespace}/{pod.name}", is_admitted=True)
        for pod in reply.pod_resources
        for container in pod.containers
        for devices in container.devices
        for device_id in devices.device_ids
    ]


async def _list(root: Root) -> api.ListPodResourcesResponse:
    path = f"{DEFAULT_ROOT_DIRECTORY}/{SOCKET}"
    if not root.exists(path):
        path = f"{(await in_thread(partial(find_kubelet, root))).root_directory}/{SOCKET}"
    async with Channel(path=str(root.path(path))) as channel:
        return await PodResourcesListerStub(channel).List(api.ListPodResourcesRequest())
