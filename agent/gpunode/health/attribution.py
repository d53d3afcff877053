"""Records which pods a history event affected, before those pods are deleted."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from gpunode.health.ledger import Ledger
from gpunode.health.monitor import HealthMonitor
from gpunode.health.rules import HealthContext
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import Allocation, Gpu, HistoryEvent

MAX_PODS_PER_DEVICE = 8
MAX_PODS_PER_EVENT = 16

# The key is a GPU's ID with one of its instances, or with None for the whole GPU.
PodsByDevice = Mapping[tuple[str, int | None], list[str]]


class PodAttributor:
    """Asks kubelet for the pods on a GPU whenever the history has a new event of that GPU."""

    def __init__(self, allocations: AllocationTracker, monitor: HealthMonitor) -> None:
        self._allocations = allocations
        self._monitor = monitor

    async def pods(self) -> PodsByDevice | None:
        """Returns the pods on each device as of this call, or None if kubelet does not answer."""
        await self._allocations.refresh()
        named = self._allocations.named()
        return None if named is None else _pods_by_device(named, self._monitor.snapshot.gpus)

    async def run(self) -> None:
        while True:
            numbers = _unattributed(await self._monitor.ledgers.until(_unattributed))
            self._monitor.update_ledger(partial(attribute_pods, numbers, await self.pods() or {}))


def attribute_pods(
    numbers: set[int], pods: PodsByDevice, ledger: Ledger, _context: HealthContext
) -> Ledger:
    """Returns the ledger with the pods filled in on the history events that have these numbers."""

    def with_pods(event: HistoryEvent) -> HistoryEvent:
        names = dict.fromkeys(
            pod
            for gpu_id in event.gpus or [event.gpu_id or ""]
            for pod in pods.get((gpu_id, event.instance), [])[:MAX_PODS_PER_DEVICE]
        )
        return replace(event, pods=tuple(names)[:MAX_PODS_PER_EVENT])

    events = (with_pods(event) if event.number in numbers else event for event in ledger.history)
    return replace(ledger, history=tuple(events))


def _pods_by_device(allocations: Sequence[Allocation], gpus: Sequence[Gpu]) -> PodsByDevice:
    partitions = {
        partition.id: (gpu.id, partition.instance)
        for gpu in gpus
        for partition in gpu.topology.slices
    }
    pods: dict[tuple[str, int | None], dict[str, None]] = {}
    for allocation in allocations:
        gpu_id, instance = partitions.get(allocation.hardware_id, (allocation.hardware_id, None))
        for key in ((gpu_id, None), (gpu_id, instance)):
            pods.setdefault(key, {})[allocation.pod] = None
    return {key: list(names) for key, names in pods.items()}


def _unattributed(ledger: Ledger) -> set[int]:
    """Returns the numbers of the history events whose pods have not been looked up yet."""
    return {event.number for event in ledger.history if event.pods is None}
