"""Pure functions that match kubelet's allocations with the processes on the GPUs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from gpunode.model import Allocation, Gpu, GpuProcess, Partition


class UsageState(str, Enum):
    """How an owner's use of a GPU compares with kubelet's allocations."""

    # The GPU is allocated to the pod, which is or is not working on it.
    BUSY = "busy"
    IDLE = "idle"
    # The GPU is in use without an allocation.
    UNALLOCATED = "unallocated"
    # The process has outlived its pod.
    ORPHANED = "orphaned"


@dataclass(frozen=True)
class Owner:
    """The pod that a process belongs to, or otherwise its systemd unit."""

    name: str
    is_pod: bool
    has_ended: bool = False


@dataclass(frozen=True)
class Usage:
    """One owner's allocations of, and processes on, one GPU or partition."""

    gpu: Gpu
    partition: Partition | None
    owner: Owner
    state: UsageState
    allocations: Sequence[Allocation] = ()
    uses: Sequence[GpuProcess] = ()


def find_usages(
    gpus: Sequence[Gpu],
    allocations: Sequence[Allocation],
    uses: Sequence[GpuProcess],
    owners: Mapping[int, Owner],
) -> Iterator[Usage]:
    """Yields each GPU's usages, the allocated ones first. `owners` is keyed by pid."""
    for gpu in gpus:
        on_gpu = [use for use in uses if use.gpu_id == gpu.id]
        allocated = list(_allocated(gpu, allocations, on_gpu, owners))
        yield from allocated
        accounted = {use for usage in allocated for use in usage.uses}
        yield from _unallocated(gpu, [use for use in on_gpu if use not in accounted], owners)


def _allocated(
    gpu: Gpu,
    allocations: Sequence[Allocation],
    uses: Sequence[GpuProcess],
    owners: Mapping[int, Owner],
) -> Iterator[Usage]:
    partitions: dict[str, Partition | None] = {
        gpu.id: None,
        **{partition.id: partition for partition in gpu.topology.slices},
    }
    by_device_and_pod: dict[tuple[str, str], list[Allocation]] = {}
    for allocation in allocations:
        for hardware_id in allocation.hardware_ids_among(partitions):
            by_device_and_pod.setdefault((hardware_id, allocation.owner), []).append(allocation)
    for (hardware_id, pod), pod_allocations in by_device_and_pod.items():
        partition, owner = partitions[hardware_id], Owner(pod, is_pod=True)
        pod_uses = [
            use
            for use in uses
            if owners[use.pid] == owner
            and (not partition or use.instance in (None, partition.instance))
        ]
        # Where the GPU reports no utilisation, as under MIG, a context is the only sign of work.
        is_busy = any(use.has_context for use in pod_uses) and gpu.readings.utilization_percent != 0
        yield Usage(
            gpu,
            partition,
            owner,
            UsageState.BUSY if is_busy else UsageState.IDLE,
            pod_allocations,
            pod_uses,
        )


def _unallocated(
    gpu: Gpu, uses: Sequence[GpuProcess], owners: Mapping[int, Owner]
) -> Iterator[Usage]:
    grouped: dict[tuple[int | None, Owner], list[GpuProcess]] = {}
    for use in uses:
        grouped.setdefault((use.instance, owners[use.pid]), []).append(use)
    for (instance, owner), owner_uses in grouped.items():
        partition = next(
            (candidate for candidate in gpu.topology.slices if candidate.instance == instance), None
        )
        state = UsageState.ORPHANED if owner.has_ended else UsageState.UNALLOCATED
        yield Usage(gpu, partition, owner, state, uses=owner_uses)
