"""Which pods hold which devices, as kubelet tells it. It needs no API server."""

from collections.abc import Mapping
from functools import partial

from grpclib.client import Channel

from gpunode.base.clock import Clock
from gpunode.base.root import Root
from gpunode.base.tasks import in_thread
from gpunode.host.kubelet import DEFAULT_ROOT_DIRECTORY, find_kubelet
from gpunode.plugin.api import podresources_pb2 as api
from gpunode.plugin.api.podresources_grpc import PodResourcesListerStub

SOCKET = "pod-resources/kubelet.sock"
DEADLINE = 3

PodsByDevice = Mapping[str, list[str]]


async def pods_by_device(root: Root, clock: Clock) -> PodsByDevice | None:
    """Each pod as namespace/name. None if kubelet does not say."""
    try:
        reply = await clock.within(DEADLINE, _list(root))
    except Exception:  # When the peer dies mid-call grpclib raises all sorts.
        return None
    pods: dict[str, list[str]] = {}
    for pod in reply.pod_resources:
        devices = (device for container in pod.containers for device in container.devices)
        for device_id in {each for device in devices for each in device.device_ids}:
            pods.setdefault(device_id, []).append(f"{pod.namespace}/{pod.name}")
    return pods


async def _list(root: Root) -> api.ListPodResourcesResponse:
    path = f"{DEFAULT_ROOT_DIRECTORY}/{SOCKET}"
    if not root.exists(path):
        path = f"{(await in_thread(partial(find_kubelet, root))).root_directory}/{SOCKET}"
    async with Channel(path=str(root.path(path))) as channel:
        return await PodResourcesListerStub(channel).List(api.ListPodResourcesRequest())
