"""The one owner of which pod holds which GPU."""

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
# While a change waits for a pod, and after an Allocate, which kubelet lists a moment later.
QUICK_POLL_INTERVAL = 1
# Kubelet limits how often it is asked, for all of its clients together.
MIN_INTERVAL = 0.25
# The pods' names outlast a restart of kubelet, so that the metrics keep their labels.
MAX_SILENCE = 30
RESEND_INTERVAL = 10


class AllocationProvider(Protocol):
    """One of the APIs through which pods get devices."""

    def read(self) -> AllocationView:
        """Returns its allocations from memory and local files, without waiting for anything."""

    async def refresh(self) -> bool:
        """Asks what has to be asked over a socket, and returns whether there was an answer."""

    def save(self) -> None:
        """Saves what the agent's next start could not find out again."""


class AllocationTracker:
    """Joins its providers' allocations. Pools, MIG, MPS, `who`, the ledger and metrics all ask it.

    The agent runs one. A command makes its own, which starts from what the agent has saved.
    """

    def __init__(
        self,
        root: Root,
        clock: Clock,
        client: PodResourcesClient | None = None,
        more_providers: Sequence[AllocationProvider] = (),
    ) -> None:
        self._root = root
        self._clock = clock
        self.client = client or PodResourcesClient(root, clock)
        self._device_manager = DeviceManagerProvider(root, clock, self.client)
        self._providers = (self._device_manager, *more_providers)
        # None until the providers have been refreshed once.
        self.views = Watchable[AllocationView | None](None)
        # Rises when kubelet should get the device lists again, which makes it write its checkpoint.
        self.resends = Watchable(0)
        self._one_caller, self._one_question = asyncio.Lock(), asyncio.Lock()
        self._refreshed_at = self._answered_at = self._resent_at = -float("inf")
        self._is_urgent = asyncio.Event()
        self._awaited: Collection[Allocation] | None = None
        self._in_doubt: set[Allocation] = set()
        self._has_rival = False
        # Every pod admitted since the last complete view has been admitted by us.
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
        return tuple(each for each in view.allocations if each.pod)

    async def refresh(self) -> AllocationView:
        """Returns a view from after this call. Callers that wait together share one question."""
        wanted_at = self._clock.now()
        async with self._one_caller:
            if self._refreshed_at <= wanted_at:
                await self._clock.sleep(
                    max(0, self._refreshed_at + MIN_INTERVAL - self._clock.now())
                )
                self._refreshed_at = self._clock.now()
                await self._ask()
            return self._read()

    async def catch_up(self) -> None:
        """Brings the view up to date for a first device list, asking kubelet only if it must."""
        view = self.current()
        needed = Certainty.OUTDATED if self._awaited is None else Certainty.COMPLETE
        if view and view.certainty < needed:
            await self._ask()

    async def in_use(self) -> AllocationView:
        """Returns the allocations for a command, named and without those of pods that have ended.

        A command cannot have kubelet rewrite its checkpoint, so the pods' processes decide.
        """
        view = await self.refresh()
        names = await in_thread(partial(names_by_uid, self._root))
        running = await in_thread(partial(running_pod_uids, self._root))
        live = (
            replace(each, pod=each.pod or names.get(each.pod_uid, ""))
            for each in view.allocations
            if each.is_listed or self.pods is None or each.pod_uid in running
        )
        return replace(view, allocations=tuple(live))

    def record_allocation(
        self, resource: str, device_ids: Sequence[str], response: ContainerEdits
    ) -> None:
        """Records an Allocate response of ours, which kubelet will report only later."""
        self._device_manager.record_allocation(resource, device_ids, response)
        self._is_urgent.set()

    def watch(self, awaited: Collection[Allocation] | None, has_rival: bool) -> None:
        """Has kubelet asked every second while a change waits, or another plugin admits pods.

        `awaited` is what the change waits for, and None if nothing waits.
        """
        self._awaited, self._has_rival = awaited, has_rival
        if awaited is not None or has_rival:
            self._is_urgent.set()

    async def run(self, statuses: StatusStore) -> None:
        """Follows kubelet, and posts the pods' names for `status` and the metrics."""
        while True:
            seen = statuses.value
            self._is_urgent.clear()
            view = await self._ask()
            statuses.set_source("pods", self.pods is not None, self._clock.now())
            statuses.allocations.set(self.named(), notify=False)
            self._ask_for_checkpoint(view)
            for provider in self._providers:
                provider.save()
            if self._awaited is None and not self._has_rival:
                await first_of(
                    self._is_urgent.wait(),
                    statuses.until(partial(_has_reconnected, seen)),
                    self._clock.sleep(POLL_INTERVAL - QUICK_POLL_INTERVAL),
                )
            await self._clock.sleep(QUICK_POLL_INTERVAL)

    async def _ask(self) -> AllocationView:
        async with self._one_question:
            if all(await asyncio.gather(*(each.refresh() for each in self._providers))):
                self._answered_at = self._clock.now()
            return self._read()

    def _read(self) -> AllocationView:
        views = [provider.read() for provider in self._providers]
        certainty = min(view.certainty for view in views)
        is_complete = certainty is Certainty.COMPLETE
        self._saw_every_admission = is_complete or (
            self._saw_every_admission and not self._has_rival
        )
        if self._saw_every_admission:
            certainty = max(certainty, Certainty.OUTDATED)
        joined = AllocationView(tuple(each for v in views for each in v.allocations), certainty)
        if joined != self.views.value:
            self.views.set(joined)
        assert self.views.value
        return self.views.value

    def _ask_for_checkpoint(self, view: AllocationView) -> None:
        """Has the lists resent while a change waits for a pod on which the sources differ."""
        in_doubt = {
            each
            for each in self._awaited or ()
            if not (each.is_listed and each.is_checkpointed)
            and each.state is not AllocationState.LOST
        }
        is_unsure = self._awaited is not None and view.certainty is not Certainty.COMPLETE
        is_due = self._clock.now() - self._resent_at >= RESEND_INTERVAL
        # Until kubelet has answered, it has not freed the devices of the pods that have ended.
        if (is_unsure and is_due) or (
            in_doubt and self.pods is not None and (is_due or in_doubt != self._in_doubt)
        ):
            self._resent_at = self._clock.now()
            self.resends.set(self.resends.value + 1)
        self._in_doubt = in_doubt


def _has_reconnected(seen: Status, status: Status) -> bool:
    return status.connected_resources != seen.connected_resources
