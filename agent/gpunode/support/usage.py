"""Pure functions that join kubelet's allocations with the processes on the GPUs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from gpunode.model import Allocation, Gpu, GpuProcess, Partition


class State(str, Enum):
    BUSY = "busy"
    IDLE = "idle"
    UNALLOCATED = "unallocated"
    ORPHANED = "orphaned"


@dataclass(frozen=True)
class Owner:
    """Whose a process is: a pod's, or else a unit's of the host."""

    name: str
    is_pod: bool
    has_ended: bool = False


@dataclass(frozen=True)
class Usage:
    """One owner's tie to one GPU or slice."""

    gpu: Gpu
    part: Partition | None
    owner: Owner
    state: State
    allocations: Sequence[Allocation] = ()
    uses: Sequence[GpuProcess] = ()


def claims(
    gpus: Sequence[Gpu],
    allocations: Sequence[Allocation],
    uses: Sequence[GpuProcess],
    owners: Mapping[int, Owner],
) -> Iterator[Usage]:
    for gpu in gpus:
        on_gpu = [use for use in uses if use.gpu_id == gpu.id]
        allocated = list(_allocated(gpu, allocations, on_gpu, owners))
        yield from allocated
        accounted = {use for claim in allocated for use in claim.uses}
        yield from _strays(gpu, [use for use in on_gpu if use not in accounted], owners)


def _allocated(
    gpu: Gpu,
    allocations: Sequence[Allocation],
    uses: Sequence[GpuProcess],
    owners: Mapping[int, Owner],
) -> Iterator[Usage]:
    parts: dict[str, Partition | None] = {gpu.id: None, **{s.id: s for s in gpu.topology.slices}}
    held: dict[tuple[str, str], list[Allocation]] = {}
    for allocation in allocations:
        for hardware_id in allocation.hardware_ids_among(parts):
            held.setdefault((hardware_id, allocation.owner), []).append(allocation)
    for (hardware_id, pod), own in held.items():
        part, owner = parts[hardware_id], Owner(pod, is_pod=True)
        within = [
            use
            for use in uses
            if owners[use.pid] == owner and (not part or use.instance in (None, part.instance))
        ]
        # Where the GPU does not say how busy it is, as under MIG, a context is all that shows.
        is_busy = any(use.has_context for use in within) and gpu.readings.utilization_percent != 0
        yield Usage(gpu, part, owner, State.BUSY if is_busy else State.IDLE, own, within)


def _strays(gpu: Gpu, uses: Sequence[GpuProcess], owners: Mapping[int, Owner]) -> Iterator[Usage]:
    grouped: dict[tuple[int | None, Owner], list[GpuProcess]] = {}
    for use in uses:
        grouped.setdefault((use.instance, owners[use.pid]), []).append(use)
    for (instance, owner), own in grouped.items():
        part = next((each for each in gpu.topology.slices if each.instance == instance), None)
        state = State.ORPHANED if owner.has_ended else State.UNALLOCATED
        yield Usage(gpu, part, owner, state, uses=own)
