"""Metrics and their samples, and the status values that the exporter reports."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gpunode.model.allocations import Allocation
from gpunode.model.hardware import Gpu
from gpunode.model.health import HistoryEvent

# The upper bounds of a duration histogram's buckets, in seconds.
DURATION_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


@dataclass(frozen=True)
class Metric:
    """A Prometheus metric's name, help text and type."""

    name: str
    help: str
    kind: str = "gauge"


@dataclass(frozen=True)
class Samples:
    """Values of several metrics that share their labels. A value of None gives no series."""

    labels: Mapping[str, str]
    values: Sequence[tuple[Metric, float | None]]


@dataclass(frozen=True)
class ScrapeContext:
    """What a vendor's series depend on, besides the hardware."""

    hostname: str
    # The allocations, by the ID of a GPU or partition.
    allocations: Mapping[str, Sequence[Allocation]] = field(default_factory=dict)
    history: Sequence[HistoryEvent] = ()
    wall_time: float = 0

    def allocations_on(self, gpu: Gpu) -> list[Allocation]:
        """Returns the allocations of the GPU and of all its partitions."""
        return self._allocations_of([gpu.id, *(partition.id for partition in gpu.topology.slices)])

    def pod_labels(self, hardware_ids: Iterable[str]) -> dict[str, str]:
        """Returns the namespace, pod and container labels for these GPUs or partitions.

        A shared device gets only the labels that name a single pod or container, so that its series
        are not repeated for each pod.
        """
        allocations = self._allocations_of(hardware_ids)
        if len({allocation.pod for allocation in allocations}) != 1:
            return {}
        namespace, _, pod = allocations[0].pod.partition("/")
        labels = {"namespace": namespace, "pod": pod}
        has_one_container = len({allocation.container for allocation in allocations}) == 1
        return labels | {"container": allocations[0].container} if has_one_container else labels

    def _allocations_of(self, hardware_ids: Iterable[str]) -> list[Allocation]:
        return [
            allocation
            for key in dict.fromkeys(hardware_ids)
            for allocation in self.allocations.get(key, ())
        ]


@dataclass(frozen=True)
class SourceState:
    """Whether something that the agent reads, such as a driver or the kernel's log, is working."""

    is_up: bool
    # The last successful read, on the monotonic clock. None if there was none, or it is not polled.
    read_at: float | None = None


@dataclass(frozen=True)
class RefusedClient:
    """An address whose requests the exporter has answered with 403."""

    address: str
    requests: int = 0
    # The time of its last request, in seconds since 1970.
    last_at: float = 0


@dataclass(frozen=True)
class Durations:
    """A histogram of durations."""

    # There is one count for each of DURATION_BOUNDS, and a last one for longer durations.
    counts: tuple[int, ...] = (0,) * (len(DURATION_BOUNDS) + 1)
    total_seconds: float = 0

    def plus(self, seconds: float) -> "Durations":
        """Returns the histogram with one more duration."""
        counts = list(self.counts)
        counts[bisect_left(DURATION_BOUNDS, seconds)] += 1
        return Durations(tuple(counts), self.total_seconds + seconds)
