"""The DevicePlugin service for one resource. Every answer comes from the snapshot."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from grpclib import GRPCError, Status

from gpunode.deviceplugin import responses
from gpunode.deviceplugin.metrics import AllocateRecorder
from gpunode.deviceplugin.wire import Call, Methods
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.model import Injection, Inventory, Resource, Snapshot, hardware_id_of
from gpunode.resources.injection.cdi_watch import CdiWatch
from gpunode.resources.placement.preference import prefer
from gpunode.util.errors import describe
from gpunode.util.tasks import first_of
from gpunode.util.watchable import Watchable

log = logging.getLogger(__name__)

PATH = "/v1beta1.DevicePlugin"


class DevicePlugin:
    """Lives for one registration, and the first stream opened on it is kubelet's."""

    def __init__(
        self,
        resource: str,
        snapshots: Watchable[Snapshot],
        recorder: AllocateRecorder,
        runtime: CdiWatch,
    ) -> None:
        self._runtime = runtime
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
                f"{PATH}/GetDevicePluginOptions": self._tell_options,
                f"{PATH}/GetPreferredAllocation": self._timed("prefer", self._prefer),
                f"{PATH}/Allocate": self._allocate_when_ready,
                f"{PATH}/PreStartContainer": lambda call: call.answer(b""),
            },
            streaming={f"{PATH}/ListAndWatch": self._list_and_watch},
        )

    def hang_up(self) -> None:
        self._hanging_up.set()

    def _timed(self, name: str, method: Callable[[Call], None]) -> Callable[[Call], None]:
        def timed(call: Call) -> None:
            with self._recorder.timed(self._resource, name):
                method(call)

        return timed

    def _tell_options(self, call: Call) -> None:
        call.answer(responses.OPTIONS.SerializeToString())

    async def _list_and_watch(self, call: Call) -> None:
        is_kubelets = not self.stream_opened.is_set()
        self.stream_opened.set()
        try:
            await first_of(self._send_lists(call), self._hanging_up.wait())
        finally:
            if is_kubelets:
                self.stream_closed.set()

    def _prefer(self, call: Call) -> None:
        request = api.PreferredAllocationRequest.FromString(call.request)
        reply = b""
        for each in request.container_requests:
            available, required = each.available_device_ids[:], each.must_include_device_ids[:]
            try:
                ids = prefer(self._offer(), available, required, each.allocation_size)
            except Exception:  # An error would fail the pod. With no preference, kubelet chooses.
                log.exception("placement failed")
                ids = []
            reply += responses.encoded_preference(tuple(ids))
            log.debug("preferred %s of %s", ids, available)
        call.answer(reply)

    def _allocate_when_ready(self, call: Call) -> Awaitable[None] | None:
        """Answers an Allocate at once, or returns an awaitable that answers it.

        Kubelet keeps a response for the life of the pod. So if the container runtime has restarted,
        the answer waits until it is known whether that runtime supports CDI.
        """
        resource = self._offer()
        injection = self._injection_for(resource)
        if injection.depends_on_runtime and not self._runtime.is_current:
            self._reserve(resource, injection, call)
            return self._allocate_after_wait(resource, injection, call)
        with self._recorder.timed(self._resource, "allocate"):
            self._allocate(resource, injection, call)
        return None

    async def _allocate_after_wait(self, resource: Resource, before: Injection, call: Call) -> None:
        """Allocates from the devices that kubelet chose from, even if those change meanwhile."""
        await self._runtime.until_current()
        injection = self._injection_for(resource)
        wanted = {
            hardware_id_of(device_id)
            for ids in responses.wanted_ids(call.request)
            for device_id in ids
        }
        if not wanted <= injection.by_device.keys():  # A chosen device has just disappeared.
            injection = before
        with self._recorder.timed(self._resource, "allocate"):
            self._allocate(resource, injection, call)

    def _injection_for(self, resource: Resource) -> Injection:
        return self._snapshots.value.injections.get(resource.inventory.vendor, Injection(""))

    def _reserve(self, resource: Resource, injection: Injection, call: Call) -> None:
        """Keeps the devices from being advertised differently before the answer is given."""
        with contextlib.suppress(Exception):  # The answer meets the same error, and reports it.
            for ids in responses.wanted_ids(call.request):
                edits = responses.container_edits(resource, injection, ids)
                self._recorder.allocations.record_allocation(self._resource, ids, edits)

    def _allocate(self, resource: Resource, injection: Injection, call: Call) -> None:
        wanted = responses.wanted_ids(call.request)
        fields = {"GPUNODE_RESOURCE": self._resource}
        try:
            edits = [responses.container_edits(resource, injection, ids) for ids in wanted]
            allocations = b"".join(map(responses.encoded_response, edits))
        except GRPCError as error:
            log.warning("refused an allocation: %s", error.message, extra=fields)
            self._recorder.refused(self._resource)
            raise
        except Exception as error:
            log.exception("an allocation failed", extra=fields)
            self._recorder.failed(self._resource, describe(error))
            raise GRPCError(Status.INTERNAL, f"gpunode failed: {describe(error)}") from None
        call.answer(allocations)
        # Kubelet need not wait for this, and no task runs first to offer the GPUs on other terms.
        self._recorder.granted(self._resource, zip(wanted, edits, strict=True))
        for ids in wanted:
            log.info("allocated %s", ", ".join(ids) or "nothing", extra=fields)

    async def _send_lists(self, call: Call) -> None:
        sent, resends = None, self._recorder.allocations.resends
        while True:
            snapshot, resend_count = self._snapshots.value, resends.value
            resource = self._offer()
            if (listing := (responses.listing(resource), resend_count)) != sent:
                await call.send(responses.encoded_list(resource))
                log.debug(
                    "sent kubelet %d healthy of %d devices", resource.healthy_count, resource.total
                )
                sent = listing
            await first_of(
                self._snapshots.changed_from(snapshot), resends.changed_from(resend_count)
            )

    def _offer(self) -> Resource:
        served = self._snapshots.value.resources.get(self._resource)
        return served or Resource(self._resource, Inventory("", self._resource))
