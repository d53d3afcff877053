"""The DevicePlugin service for one resource. Every answer comes from the snapshot."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from grpclib import GRPCError, Status

from gpunode.base.errors import describe
from gpunode.base.latest import Latest
from gpunode.base.tasks import first_of
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.model import Inventory, Resource, Snapshot
from gpunode.plugin import replies
from gpunode.plugin.outcomes import Outcomes
from gpunode.plugin.placement import prefer
from gpunode.plugin.wire import Call, Methods

log = logging.getLogger(__name__)

PATH = "/v1beta1.DevicePlugin"


class DevicePlugin:
    """Lives for one registration, and the first stream opened on it is kubelet's."""

    def __init__(self, resource: str, snapshots: Latest[Snapshot], outcomes: Outcomes) -> None:
        self.stream_opened = asyncio.Event()
        self.stream_closed = asyncio.Event()
        self._resource = resource
        self._snapshots = snapshots
        self._outcomes = outcomes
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
            with self._outcomes.timed(self._resource, name):
                method(call)

        return timed

    def _tell_options(self, call: Call) -> None:
        call.answer(replies.OPTIONS.SerializeToString())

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
            reply += replies.encoded_preference(tuple(ids))
            log.debug("preferred %s of %s", ids, available)
        call.answer(reply)

    def _allocate_when_ready(self, call: Call) -> Awaitable[None] | None:
        """Answers from the offer that kubelet chose from, even if that changes during a wait."""
        offer = self._offer()
        allocate = self._timed("allocate", partial(self._allocate, offer))

        async def allocate_after(pending: Awaitable[None]) -> None:
            await pending
            allocate(call)

        if pending := offer.pending():
            self._reserve(offer, call)
            return allocate_after(pending)
        allocate(call)
        return None

    def _reserve(self, offer: Resource, call: Call) -> None:
        """Keeps the devices from being offered on other terms before the answer is given."""
        with contextlib.suppress(Exception):  # The answer meets the same error, and reports it.
            for ids in replies.wanted_ids(call.request):
                edits = replies.container_edits(offer, ids)
                self._outcomes.allocations.note_grant(self._resource, ids, edits)

    def _allocate(self, offer: Resource, call: Call) -> None:
        wanted = replies.wanted_ids(call.request)
        fields = {"GPUNODE_RESOURCE": self._resource}
        try:
            responses = [replies.container_edits(offer, ids) for ids in wanted]
            allocations = b"".join(map(replies.encoded_response, responses))
        except GRPCError as error:
            log.warning("refused an allocation: %s", error.message, extra=fields)
            self._outcomes.refused(self._resource)
            raise
        except Exception as error:
            log.exception("an allocation failed", extra=fields)
            self._outcomes.failed(self._resource, describe(error))
            raise GRPCError(Status.INTERNAL, f"gpunode failed: {describe(error)}") from None
        call.answer(allocations)
        # Kubelet need not wait for this, and no task runs first to offer the GPUs on other terms.
        self._outcomes.granted(self._resource, zip(wanted, responses, strict=True))
        for ids in wanted:
            log.info("allocated %s", ", ".join(ids) or "nothing", extra=fields)

    async def _send_lists(self, call: Call) -> None:
        sent = None
        while True:
            snapshot = self._snapshots.value
            offer = self._offer()
            if (listing := (replies.listing(offer), snapshot.resends)) != sent:
                await call.send(replies.encoded_list(offer))
                log.debug("sent kubelet %d healthy of %d devices", offer.healthy_count, offer.total)
                sent = listing
            await self._snapshots.changed_from(snapshot)

    def _offer(self) -> Resource:
        served = self._snapshots.value.resources.get(self._resource)
        return served or Resource(self._resource, Inventory("", self._resource))
