"""What became of the allocations that kubelet asked for."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import Durations, Edits


class Outcomes:
    def __init__(
        self,
        board: Board,
        clock: Clock,
        allocations: AllocationTracker,
        on_failure: Callable[[str, str], None],
    ) -> None:
        self.allocations = allocations
        self._board = board
        self._clock = clock
        self._on_failure = on_failure

    @contextlib.contextmanager
    def timed(self, resource: str, call: str) -> Iterator[None]:
        started = self._clock.now()
        try:
            yield
        finally:
            times = self._board.value.admission_times
            durations = times.get((resource, call), Durations()).plus(self._clock.now() - started)
            self._board.note(admission_times={**times, (resource, call): durations})

    def granted(self, resource: str, responses: Iterable[tuple[Sequence[str], Edits]]) -> None:
        """`responses` has each container's device IDs, with what it was given for them."""
        for device_ids, response in responses:
            self.allocations.note_grant(resource, device_ids, response)
        self._count(resource, "granted")

    def refused(self, resource: str) -> None:
        """The request was at fault. That never costs capacity, or a tenant could use it to."""
        self._count(resource, "refused")

    def failed(self, resource: str, cause: str) -> None:
        """We were at fault, and the pod's replacement would meet the same."""
        self._on_failure(resource, cause)
        self._count(resource, "failed")

    def _count(self, resource: str, outcome: str) -> None:
        counts = self._board.value.allocate_counts
        count = counts.get((resource, outcome), 0) + 1
        self._board.note(allocate_counts={**counts, (resource, outcome): count})
