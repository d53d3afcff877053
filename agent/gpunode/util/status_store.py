"""The agent's current status, which its tasks write and wait on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from gpunode.model import (
    AllocateStats,
    Allocation,
    CheckupStatus,
    ExporterStatus,
    HoldStatus,
    NodeStatus,
    Problem,
    RefusedClient,
    Snapshot,
    SourceState,
    Status,
)
from gpunode.util.watchable import Watchable

T = TypeVar("T")


@dataclass
class Section(Generic[T]):
    """One field of the status. A test checks that only one module sets each section."""

    _store: Watchable[Status]
    _name: str

    @property
    def value(self) -> T:
        value: T = getattr(self._store.value, self._name)
        return value

    def set(self, value: T, notify: bool = True) -> None:
        """Replaces the section. If `notify` is false, tasks that wait on the status do not wake."""
        change: dict[str, Any] = {self._name: value}
        self._store.set(replace(self._store.value, **change), notify)


class StatusStore(Watchable[Status]):
    """Holds the one Status from which `gpunode status`, the metrics and the log are made."""

    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self.snapshot = Section[Snapshot](self, "snapshot")
        self.connected_resources = Section[frozenset[str]](self, "connected_resources")
        self.conflicts = Section[Mapping[str, str]](self, "conflicts")
        self.allocate_stats = Section[AllocateStats](self, "allocate_stats")
        self.hold = Section[HoldStatus](self, "hold")
        self.allocations = Section[tuple[Allocation, ...] | None](self, "allocations")
        self.cdi_obstacle = Section[str | None](self, "cdi_obstacle")
        self.node = Section[NodeStatus](self, "node")
        self.profile_label = Section[str | None](self, "profile_label")
        self.pod_ranges = Section[tuple[str, ...] | None](self, "pod_ranges")
        self.exporter = Section[ExporterStatus](self, "exporter")
        self.refused_clients = Section[tuple[RefusedClient, ...]](self, "refused_clients")
        self.checkup = Section[CheckupStatus](self, "checkup")

    def set_source(self, name: str, is_up: bool, now: float | None = None) -> None:
        """Records whether a source of data could be read, and if so that it was read at `now`."""
        last = self.value.sources.get(name, SourceState(False))
        sources = {**self.value.sources, name: SourceState(is_up, now if is_up else last.read_at)}
        self.set(replace(self.value, sources=sources), notify=False)

    def remove_source(self, name: str) -> None:
        sources = {key: state for key, state in self.value.sources.items() if key != name}
        self.set(replace(self.value, sources=sources), notify=False)

    def set_problems(self, task: str, *problems: Problem | None) -> None:
        """Replaces all the problems that this task has reported."""
        current = tuple(problem for problem in problems if problem)
        if current != self.value.problems_by_task.get(task, ()):
            by_task = {**self.value.problems_by_task, task: current}
            self.set(replace(self.value, problems_by_task=by_task))
