"""Records the duration and the outcome of kubelet's calls to the device plugin."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import ContainerEdits, Durations
from gpunode.util.clock import Clock
from gpunode.util.status_store import StatusStore


class AllocateRecorder:
    """Reports each Allocate to the metrics and the AllocationTracker, and a failure to health."""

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
        """Adds the duration of the `with` block to the histogram of this resource and call."""
        started = self._clock.now()
        try:
            yield
        finally:
            stats, key = self._statuses.allocate_stats.value, (resource, call)
            durations = stats.durations.get(key, Durations()).plus(self._clock.now() - started)
            stats = replace(stats, durations={**stats.durations, key: durations})
            self._statuses.allocate_stats.set(stats, notify=False)

    def allocated(
        self, resource: str, responses: Iterable[tuple[Sequence[str], ContainerEdits]]
    ) -> None:
        """Records a success. `responses` has each container's device IDs and container edits."""
        for device_ids, response in responses:
            self.allocations.record_allocation(resource, device_ids, response)
        self._count(resource, "granted")

    def refused(self, resource: str) -> None:
        """Records an invalid request.

        That never withdraws a GPU, since any pod could otherwise take capacity away on purpose.
        """
        self._count(resource, "refused")

    def failed(self, resource: str, cause: str) -> None:
        """Records a bug of ours. It withdraws the resource, since the next pod would fail too."""
        self._on_failure(resource, cause)
        self._count(resource, "failed")

    def _count(self, resource: str, outcome: str) -> None:
        stats, key = self._statuses.allocate_stats.value, (resource, outcome)
        stats = replace(stats, counts={**stats.counts, key: stats.counts.get(key, 0) + 1})
        self._statuses.allocate_stats.set(stats, notify=False)
