"""What became of the allocations that kubelet asked for."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import ContainerEdits, Durations
from gpunode.util.clock import Clock
from gpunode.util.status_store import StatusStore


class AllocateRecorder:
    def __init__(
        self,
        statuses: StatusStore,
        clock: Clock,
        allocations: AllocationTracker,
        on_failure: Callable[[str, str], None],
    ) -> None:
        self.allocations = allocations
        self._statuses = statuses
        self._clock = clock
        self._on_failure = on_failure

    @contextlib.contextmanager
    def timed(self, resource: str, call: str) -> Iterator[None]:
        started = self._clock.now()
        try:
            yield
        finally:
            stats, key = self._statuses.allocate_stats.value, (resource, call)
            durations = stats.durations.get(key, Durations()).plus(self._clock.now() - started)
            stats = replace(stats, durations={**stats.durations, key: durations})
            self._statuses.allocate_stats.set(stats, notify=False)

    def granted(
        self, resource: str, responses: Iterable[tuple[Sequence[str], ContainerEdits]]
    ) -> None:
        """`responses` has each container's device IDs, with what it was given for them."""
        for device_ids, response in responses:
            self.allocations.record_allocation(resource, device_ids, response)
        self._count(resource, "granted")

    def refused(self, resource: str) -> None:
        """The request was at fault. That never costs capacity, or a tenant could use it to."""
        self._count(resource, "refused")

    def failed(self, resource: str, cause: str) -> None:
        """We were at fault, and the pod's replacement would meet the same."""
        self._on_failure(resource, cause)
        self._count(resource, "failed")

    def _count(self, resource: str, outcome: str) -> None:
        stats, key = self._statuses.allocate_stats.value, (resource, outcome)
        stats = replace(stats, counts={**stats.counts, key: stats.counts.get(key, 0) + 1})
        self._statuses.allocate_stats.set(stats, notify=False)
