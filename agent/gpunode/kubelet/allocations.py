"""The AllocationTracker, which is the one place that knows which pod has which device."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from gpunode.host.pods import names_by_uid, running_pod_uids
from gpunode.kubelet.device_manager import DeviceManagerProvider
from gpunode.kubelet.pod_resources import PodResourcesClient
from gpunode.model import (
    Allocation,
    AllocationState,
    AllocationView,
    Certainty,
    ContainerEdits,
    Status,
)
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of, in_thread
from gpunode.util.watchable import Watchable

POLL_INTERVAL = 10
# The interval while a change waits for a pod, and after an Allocate, which kubelet lists shortly.
QUICK_POLL_INTERVAL = 1
# Kubelet limits the rate of pod-resources calls, for all of its clients together.
MIN_INTERVAL = 0.25
# Pod names are kept this long without an answer, so that metrics keep their pod labels while
# kubelet restarts.
MAX_SILENCE = 30
RESEND_INTERVAL = 10


class AllocationProvider(Protocol):
    """One of the APIs through which pods get devices."""

    def read(self) -> AllocationView:
        """Returns its allocations from memory and local files, without waiting for anything."""

    async def refresh(self) -> bool:
        """Queries the API over its socket, and returns whether there was an answer."""

    def save(self) -> None:
        """Saves what the agent's next start could not find out again."""


class AllocationTracker:
    """Combines the allocations of its providers, for pools, MIG, MPS, `who`, health and metrics.

    The agent runs one tracker. A command makes its own, which starts from what the agent has saved.
    """

    def __init__(self, root: Root, clock: Clock, client: PodResourcesClient | None = None) -> None:
        self._root = root
        self._clock = clock
        self.client = client or PodResourcesClient(root, clock)
        self._device_manager = DeviceManagerProvider(root, clock, self.client)
        self._providers: Sequence[AllocationProvider] = (self._device_manager,)
        # None until the providers have been refreshed once.
        self.views = Watchable[AllocationView | None](None)
        # Rises when kubelet should get the device lists again, which makes it write its checkpoint.
        self.resends = Watchable(0)
        self._refresh_lock, self._query_lock = asyncio.Lock(), asyncio.Lock()
        self._refreshed_at = self._answered_at = self._resent_at = -float("inf")
        self._is_urgent = asyncio.Event()
        self._awaited: Collection[Allocation] | None = None
        self._disputed: set[Allocation] = set()
        self._has_conflict = False
        # Whether gpunode itself has answered every Allocate since the last complete view.
        self._saw_every_admission = False

    @property
    def pods(self) -> frozenset[str] | None:
        """Every pod of the node, as namespace/name. None if kubelet did not answer last time."""
        return self._device_manager.pods

    def current(self) -> AllocationView | None:
        """Returns the allocations without waiting, or None if kubelet has yet to be asked."""
        return self.views.value and self._read()

    def named(self) -> tuple[Allocation, ...] | None:
        """Returns the allocations whose pods are known by name, or None if kubelet is silent."""
        view = self.current()
        if view is None or self._clock.now() - self._answered_at > MAX_SILENCE:
            return None
        return tuple(allocation for allocation in view.allocations if allocation.pod)

    async def refresh(self) -> AllocationView:
        """Returns a view that is newer than this call. Concurrent callers share one query."""
        wanted_at = self._clock.now()
        async with self._refresh_lock:
            if self._refreshed_at <= wanted_at:
                await self._clock.sleep(
                    max(0, self._refreshed_at + MIN_INTERVAL - self._clock.now())
                )
                self._refreshed_at = self._clock.now()
                await self._query()
            return self._read()

    async def catch_up(self) -> None:
        """Brings the view up to date for a first device list, asking kubelet only if it must."""
        view = self.current()
        needed = Certainty.OUTDATED if self._awaited is None else Certainty.COMPLETE
        if view and view.certainty < needed:
            await self._query()

    async def in_use(self) -> AllocationView:
        """Returns the allocations for a command, named and without those of pods that have ended.

        A command cannot have kubelet rewrite its checkpoint, so the pods' processes decide.
        """
        view = await self.refresh()
        names = await in_thread(partial(names_by_uid, self._root))
        running = await in_thread(partial(running_pod_uids, self._root))
        live = (
            replace(allocation, pod=allocation.pod or names.get(allocation.pod_uid, ""))
            for allocation in view.allocations
            if allocation.is_listed or self.pods is None or allocation.pod_uid in running
        )
        return replace(view, allocations=tuple(live))

    def record_allocation(
        self, resource: str, device_ids: Sequence[str], response: ContainerEdits
    ) -> None:
        """Records an Allocate response of ours, which kubelet will report only later."""
        self._device_manager.record_allocation(resource, device_ids, response)
        self._is_urgent.set()

    def set_awaited(self, awaited: Collection[Allocation] | None, has_conflict: bool) -> None:
        """Makes the tracker poll every second while a change waits or another plugin admits pods.

        `awaited` has the allocations that the change waits for, and is None if no change waits.
        """
        self._awaited, self._has_conflict = awaited, has_conflict
        if awaited is not None or has_conflict:
            self._is_urgent.set()

    def request_checkpoint(self, min_interval: float = 0) -> None:
        """Has the device lists sent again, which makes kubelet rewrite its checkpoint.

        It does nothing if that was last done less than `min_interval` seconds ago.
        """
        if self._clock.now() - self._resent_at >= min_interval:
            self._resent_at = self._clock.now()
            self.resends.set(self.resends.value + 1)

    async def run(self, statuses: StatusStore) -> None:
        """Polls kubelet, and publishes the pods' names for `status` and the metrics."""
        while True:
            seen = statuses.value
            self._is_urgent.clear()
            view = await self._query()
            statuses.set_source("pods", self.pods is not None, self._clock.now())
            statuses.allocations.set(self.named(), notify=False)
            self._ask_for_checkpoint(view)
            for provider in self._providers:
                provider.save()
            if self._awaited is None and not self._has_conflict:
                await first_of(
                    self._is_urgent.wait(),
                    statuses.until(partial(_has_reconnected, seen)),
                    self._clock.sleep(POLL_INTERVAL - QUICK_POLL_INTERVAL),
                )
            await self._clock.sleep(QUICK_POLL_INTERVAL)

    async def _query(self) -> AllocationView:
        async with self._query_lock:
            if all(await asyncio.gather(*(provider.refresh() for provider in self._providers))):
                self._answered_at = self._clock.now()
            return self._read()

    def _read(self) -> AllocationView:
        views = [provider.read() for provider in self._providers]
        certainty = min(view.certainty for view in views)
        is_complete = certainty is Certainty.COMPLETE
        self._saw_every_admission = is_complete or (
            self._saw_every_admission and not self._has_conflict
        )
        if self._saw_every_admission:
            certainty = max(certainty, Certainty.OUTDATED)
        joined = AllocationView(
            tuple(allocation for view in views for allocation in view.allocations), certainty
        )
        if joined != self.views.value:
            self.views.set(joined)
        assert self.views.value
        return self.views.value

    def _ask_for_checkpoint(self, view: AllocationView) -> None:
        """Has kubelet rewrite its checkpoint, if that is needed.

        It is while a change waits, and either the view is incomplete or the checkpoint and
        the pod-resources API disagree about one of the awaited pods.
        """
        disputed = {
            allocation
            for allocation in self._awaited or ()
            if not (allocation.is_listed and allocation.is_checkpointed)
            and allocation.state is not AllocationState.LOST
        }
        is_unsure = self._awaited is not None and view.certainty is not Certainty.COMPLETE
        is_due = self._clock.now() - self._resent_at >= RESEND_INTERVAL
        # Until kubelet has answered a query, it has not freed the devices of pods that have ended.
        if (is_unsure and is_due) or (
            disputed and self.pods is not None and (is_due or disputed != self._disputed)
        ):
            self.request_checkpoint()
        self._disputed = disputed


def _has_reconnected(seen: Status, status: Status) -> bool:
    return status.connected_resources != seen.connected_resources
