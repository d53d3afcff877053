"""The DevicePlugin gRPC service for one resource. Every response is built from the snapshot."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable

from grpclib import GRPCError, Status

from gpunode.deviceplugin import responses
from gpunode.deviceplugin.metrics import AllocateRecorder
from gpunode.deviceplugin.wire import Call, Methods
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.model import Injection, Inventory, Resource, Snapshot
from gpunode.resources.injection.cdi_watch import CdiWatch
from gpunode.resources.placement.preference import prefer
from gpunode.util.errors import describe
from gpunode.util.tasks import first_of
from gpunode.util.watchable import Watchable, until_any_is_set

log = logging.getLogger(__name__)

PATH = "/v1beta1.DevicePlugin"
NO_INJECTION = Injection("")


class DevicePlugin:
    """Answers kubelet's calls for the length of one registration.

    The first ListAndWatch stream is taken to be kubelet's. Other clients may open more.
    """

    def __init__(
        self,
        resource: str,
        snapshots: Watchable[Snapshot],
        recorder: AllocateRecorder,
        cdi: CdiWatch,
    ) -> None:
        self._cdi = cdi
        self.stream_opened = asyncio.Event()
        self.stream_closed = asyncio.Event()
        self._resource = resource
        self._snapshots = snapshots
        self._recorder = recorder
        self._hanging_up = asyncio.Event()

    @property
    def methods(self) -> Methods:
        return Methods(
            unary={
                f"{PATH}/GetDevicePluginOptions": self._get_options,
                f"{PATH}/GetPreferredAllocation": self._get_preferred_allocation,
                f"{PATH}/Allocate": self._allocate_when_ready,
                f"{PATH}/PreStartContainer": lambda call: call.answer(b""),
            },
            streaming={f"{PATH}/ListAndWatch": self._list_and_watch},
        )

    def hang_up(self) -> None:
        """Ends every ListAndWatch stream."""
        self._hanging_up.set()

    def _get_options(self, call: Call) -> None:
        call.answer(responses.OPTIONS.SerializeToString())

    async def _list_and_watch(self, call: Call) -> None:
        is_kubelets = not self.stream_opened.is_set()
        self.stream_opened.set()
        try:
            await first_of(self._send_lists(call), self._hanging_up.wait())
        finally:
            if is_kubelets:
                self.stream_closed.set()

    def _get_preferred_allocation(self, call: Call) -> None:
        with self._recorder.timed(self._resource, "prefer"):
            request = api.PreferredAllocationRequest.FromString(call.request)
            call.answer(b"".join(map(self._preference_for, request.container_requests)))

    def _preference_for(self, request: api.ContainerPreferredAllocationRequest) -> bytes:
        available, required = request.available_device_ids[:], request.must_include_device_ids[:]
        resource = self._current_resource()
        if resource.readmission_ids:  # Kubelet sees these as Healthy, but Allocate refuses them.
            available = [each for each in available if each not in resource.readmission_ids]
        try:
            ids = prefer(resource, available, required, request.allocation_size)
        except Exception:  # An error would fail the pod. With no preference, kubelet chooses.
            log.exception("placement failed")
            ids = []
        log.debug("preferred %s of %s", ids, available)
        return responses.encoded_preference(tuple(ids))

    def _allocate_when_ready(self, call: Call) -> Awaitable[None] | None:
        """Answers an Allocate at once, or returns an awaitable that answers it.

        Kubelet keeps a response for the life of the pod. So if the container runtime has restarted,
        the answer waits until it is known whether that runtime supports CDI.
        """
        resource = self._current_resource()
        if self._injection_for(resource).depends_on_runtime and not self._cdi.is_current:
            self._reserve(resource, call)
            return self._allocate_after_wait(resource, call)
        with self._recorder.timed(self._resource, "allocate"):
            self._allocate(resource, call)
        return None

    async def _allocate_after_wait(self, resource: Resource, call: Call) -> None:
        """Allocates from the devices that kubelet chose from, even if those change meanwhile."""
        await self._cdi.until_current()
        with self._recorder.timed(self._resource, "allocate"):
            self._allocate(resource, call)

    def _injection_for(self, resource: Resource) -> Injection:
        return self._snapshots.value.injections.get(resource.inventory.vendor, NO_INJECTION)

    def _reserve(self, resource: Resource, call: Call) -> None:
        """Records the allocation early, so that the devices keep their config during the wait."""
        with contextlib.suppress(Exception):  # _allocate gets the same error, and reports it.
            for ids in responses.requested_ids(call.request):
                edits = responses.container_edits(resource, self._injection_for(resource), ids)
                self._recorder.allocations.record_allocation(self._resource, ids, edits)

    def _allocate(self, resource: Resource, call: Call) -> None:
        requested, injection = responses.requested_ids(call.request), self._injection_for(resource)
        fields = {"GPUNODE_RESOURCE": self._resource}
        try:
            edits = [responses.container_edits(resource, injection, ids) for ids in requested]
            response = b"".join(map(responses.encoded_response, edits))
        except GRPCError as error:
            log.warning("refused an allocation: %s", error.message, extra=fields)
            self._recorder.refused(self._resource)
            raise
        except Exception as error:
            log.exception("an allocation failed", extra=fields)
            self._recorder.failed(self._resource, describe(error))
            raise GRPCError(Status.INTERNAL, f"gpunode failed: {describe(error)}") from None
        call.answer(response)
        # Recording comes after the answer, so that kubelet need not wait for it. No other task runs
        # in between, so the devices cannot be advertised under another config meanwhile.
        self._recorder.allocated(self._resource, zip(requested, edits, strict=True))
        for ids in requested:
            log.info("allocated %s", ", ".join(ids) or "nothing", extra=fields)

    async def _send_lists(self, call: Call) -> None:
        """Sends the device list at once, after each change to it, and when the tracker asks."""
        sent, resends = None, self._recorder.allocations.resends
        while True:
            snapshot, resend_count = self._snapshots.value, resends.value
            resource = self._current_resource()
            if (listing := (responses.listing(resource), resend_count)) != sent:
                await call.send(responses.encoded_list(resource))
                log.debug(
                    "sent kubelet %d healthy of %d devices", resource.healthy_count, resource.total
                )
                sent = listing
            while (self._snapshots.value, resends.value) == (snapshot, resend_count):
                await until_any_is_set(self._snapshots, resends)

    def _current_resource(self) -> Resource:
        """Returns the resource from the latest snapshot, or an empty one if it has just gone."""
        resource = self._snapshots.value.resources.get(self._resource)
        return resource or Resource(self._resource, Inventory("", self._resource))
