"""A client of kubelet's pod-resources API, which works without the API server.

gRPC is imported inside the functions, so that the agent loads it while its workers start.
"""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from gpunode.kubelet.discovery import find_kubelet
from gpunode.kubelet.layouts import DEFAULT_ROOT_DIRECTORY
from gpunode.model import Allocation, group_by_hardware_id
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.root import Root
from gpunode.util.tasks import in_thread

log = logging.getLogger(__name__)

Pods = Mapping[str, Sequence[Allocation]]
SOCKET = "pod-resources/kubelet.sock"
SERVICE = "/v1.PodResourcesLister"
DEADLINE = 3
WORD = re.compile(rb"[!-~]+")


class PodResourcesClient:
    """Queries kubelet's pod-resources API. Each query returns None if kubelet does not answer."""

    def __init__(self, root: Root, clock: Clock) -> None:
        self._root = root
        self._clock = clock
        self.socket = root.path(f"{DEFAULT_ROOT_DIRECTORY}/{SOCKET}")
        # Whether anything listened on the socket at the last call.
        self.was_listening = False
        self._last_pods: Pods | None = None
        self._last_words: object = None

    async def locate(self) -> None:
        """Finds the socket, which moves with kubelet's --root-dir."""
        path = f"{DEFAULT_ROOT_DIRECTORY}/{SOCKET}"
        if not self._root.exists(path):
            path = f"{(await in_thread(partial(find_kubelet, self._root))).root_directory}/{SOCKET}"
        self.socket = self._root.path(path)

    async def list_pods(self) -> Pods | None:
        """Returns every pod's allocations, by namespace/name.

        The call also makes kubelet free the devices of the pods that have ended.
        """
        from gpunode.kubelet.api.podresources_pb2 import ListPodResourcesRequest

        encoded = await self._call("List", ListPodResourcesRequest())
        if encoded is None:
            return None
        # Pure-Python protobuf takes a second for many thousands of replicas, so an answer with the
        # same names and IDs is not parsed again. Their order differs from call to call.
        words = len(encoded), frozenset(WORD.findall(encoded))
        if self._last_pods is None or words != self._last_words:
            self._last_pods, self._last_words = (
                await in_thread(partial(_parse_pods, encoded)),
                words,
            )
        return self._last_pods

    def forget_pods(self) -> None:
        """Makes sure that the next answer is parsed, since pods may have exchanged devices."""
        self._last_pods = None

    async def list_advertised(self) -> dict[str, set[str]] | None:
        """Returns the healthy device IDs of every plugin, by resource."""
        from gpunode.kubelet.api.podresources_pb2 import (
            AllocatableResourcesRequest,
            AllocatableResourcesResponse,
        )

        encoded = await self._call("GetAllocatableResources", AllocatableResourcesRequest())
        if encoded is None:
            return None
        advertised: dict[str, set[str]] = {}
        for devices in AllocatableResourcesResponse.FromString(encoded).devices:
            advertised.setdefault(devices.resource_name, set()).update(devices.device_ids)
        return advertised

    async def are_allocatable(self, device_ids: Collection[str]) -> bool:
        """Returns whether kubelet answers, and has each of these device IDs as Healthy."""
        from gpunode.kubelet.api.podresources_pb2 import (
            AllocatableResourcesRequest,
            ContainerDevices,
        )

        encoded = await self._call("GetAllocatableResources", AllocatableResourcesRequest())
        # Parsing many thousands of replicas would take seconds, so each ID's field is searched for.
        fields = (ContainerDevices(device_ids=[each]).SerializeToString() for each in device_ids)
        return encoded is not None and all(field in encoded for field in fields)

    async def _call(self, name: str, request: Any) -> bytes | None:
        from grpclib.client import Channel, UnaryUnaryMethod

        async def call() -> bytes:
            async with Channel(path=str(self.socket)) as channel:
                method: Any = UnaryUnaryMethod(
                    channel, f"{SERVICE}/{name}", type(request), _Unparsed
                )
                return bytes(await method(request))

        try:
            response = await self._clock.within(DEADLINE, call())
        except Exception as error:  # If the peer dies during a call, grpclib raises many types.
            log.debug("kubelet's pod-resources API gave no answer: %s", describe(error))
            self.was_listening = not isinstance(error, ConnectionRefusedError | FileNotFoundError)
            return None
        self.was_listening = True
        return response


class _Unparsed(bytes):
    """A message type that makes grpclib return a response's bytes without parsing them."""

    @classmethod
    def FromString(cls, encoded: bytes) -> bytes:  # noqa: N802 (protobuf's name)
        return encoded


def _parse_pods(encoded: bytes) -> Pods:
    from gpunode.kubelet.api.podresources_pb2 import ListPodResourcesResponse

    pods: dict[str, list[Allocation]] = {}
    for pod in ListPodResourcesResponse.FromString(encoded).pod_resources:
        name = f"{pod.namespace}/{pod.name}"
        allocations = pods.setdefault(name, [])
        for container in pod.containers:
            by_resource: dict[str, list[str]] = {}
            for devices in container.devices:
                by_resource.setdefault(devices.resource_name, []).extend(devices.device_ids)
            allocations += [
                Allocation(resource, group, name, container.name, is_listed=True)
                for resource, device_ids in by_resource.items()
                for group in group_by_hardware_id(device_ids)
            ]
    return pods
