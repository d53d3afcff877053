"""What is measured, and the names that it is published under."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gpunode.model.allocations import Allocation
from gpunode.model.hardware import Gpu
from gpunode.model.health import HistoryEvent

DURATION_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


@dataclass(frozen=True)
class Metric:
    name: str
    help: str
    kind: str = "gauge"


@dataclass(frozen=True)
class Samples:
    """Values that share their labels. None gives no series."""

    labels: Mapping[str, str]
    values: Sequence[tuple[Metric, float | None]]


@dataclass(frozen=True)
class ScrapeContext:
    """What a vendor's series depend on, besides the hardware."""

    hostname: str
    # By the ID of a GPU or slice.
    allocations: Mapping[str, Sequence[Allocation]] = field(default_factory=dict)
    history: Sequence[HistoryEvent] = ()
    wall_time: float = 0

    def allocations_on(self, gpu: Gpu) -> list[Allocation]:
        """Of the GPU and of all its slices."""
        return self._allocations_of([gpu.id, *(each.id for each in gpu.topology.slices)])

    def pod_labels(self, hardware_ids: Iterable[str]) -> dict[str, str]:
        """Only what all holders agree on, so that no series is repeated for a second pod."""
        allocations = self._allocations_of(hardware_ids)
        if len({each.pod for each in allocations}) != 1:
            return {}
        namespace, _, pod = allocations[0].pod.partition("/")
        labels = {"namespace": namespace, "pod": pod}
        is_alone = len({each.container for each in allocations}) == 1
        return labels | {"container": allocations[0].container} if is_alone else labels

    def _allocations_of(self, hardware_ids: Iterable[str]) -> list[Allocation]:
        return [
            each for key in dict.fromkeys(hardware_ids) for each in self.allocations.get(key, ())
        ]


@dataclass(frozen=True)
class SourceState:
    is_up: bool
    # On the monotonic clock: its last success. None if it has had none, or is not polled.
    read_at: float | None = None


@dataclass(frozen=True)
class RefusedClient:
    """An address whose requests the exporter has answered with 403."""

    address: str
    requests: int = 0
    # On the wall clock.
    last_at: float = 0


@dataclass(frozen=True)
class Durations:
    # One for each of the bounds, and one for what is longer.
    counts: tuple[int, ...] = (0,) * (len(DURATION_BOUNDS) + 1)
    total_seconds: float = 0

    def plus(self, seconds: float) -> "Durations":
        counts = list(self.counts)
        counts[bisect_left(DURATION_BOUNDS, seconds)] += 1
        return Durations(tuple(counts), self.total_seconds + seconds)
