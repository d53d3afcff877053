"""What became of the allocations that kubelet asked for."""

from collections.abc import Callable, Sequence

from gpunode.base.board import Board


class Outcomes:
    def __init__(
        self,
        board: Board,
        on_grant: Callable[[str, Sequence[str]], None],
        on_failure: Callable[[str, str], None],
    ) -> None:
        self._board = board
        self._on_grant = on_grant
        self._on_failure = on_failure

    def granted(self, resource: str, device_ids: Sequence[str]) -> None:
        self._on_grant(resource, device_ids)
        self._count(resource, "granted")

    def refused(self, resource: str) -> None:
        """The request was at fault. That never costs capacity, or a tenant could use it to."""
        self._count(resource, "refused")

    def failed(self, resource: str, cause: str) -> None:
        """We were at fault, and the pod's replacement would meet the same."""
        self._on_failure(resource, cause)
        self._count(resource, "failed")

    def _count(self, resource: str, outcome: str) -> None:
        counts = self._board.value.allocations
        count = counts.get((resource, outcome), 0) + 1
        self._board.post(allocations={**counts, (resource, outcome): count})
