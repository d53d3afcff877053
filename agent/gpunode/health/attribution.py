"""Names the pods that a fault or event befell, while they are still there to be named."""

from collections.abc import Mapping, Sequence
from functools import partial

from gpunode.health import transitions
from gpunode.health.context import HealthContext
from gpunode.health.ledger import Ledger
from gpunode.health.monitor import HealthMonitor
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import Allocation, Gpu

MAX_PODS = 8

# By a GPU's ID, and one of its instances or None for all of it.
PodsByDevice = Mapping[tuple[str, int | None], list[str]]


class PodAttributor:
    def __init__(self, allocations: AllocationTracker, monitor: HealthMonitor) -> None:
        self._allocations = allocations
        self._monitor = monitor

    async def pods(self) -> PodsByDevice | None:
        """Returns the pods on each device as of this call, or None if kubelet does not say."""
        await self._allocations.refresh()
        named = self._allocations.named()
        return None if named is None else _by_device(named, self._monitor.snapshot.gpus)

    async def run(self) -> None:
        while True:
            numbers = _unattributed(await self._monitor.ledgers.until(_unattributed))
            self._monitor.change(partial(_attribute, numbers, await self.pods() or {}))


def _by_device(allocations: Sequence[Allocation], gpus: Sequence[Gpu]) -> PodsByDevice:
    slices = {each.id: (gpu.id, each.instance) for gpu in gpus for each in gpu.topology.slices}
    pods: dict[tuple[str, int | None], dict[str, None]] = {}
    for allocation in allocations:
        hardware_id = allocation.hardware_id
        gpu_id, instance = slices.get(hardware_id, (hardware_id, None))
        for key in ((gpu_id, None), (gpu_id, instance)):
            pods.setdefault(key, {})[allocation.pod] = None
    return {key: list(names) for key, names in pods.items()}


def _unattributed(ledger: Ledger) -> set[int]:
    return {event.number for event in ledger.history if event.pods is None}


def _attribute(
    numbers: set[int], pods: PodsByDevice, ledger: Ledger, _context: HealthContext
) -> Ledger:
    return transitions.attribute(
        ledger, numbers, {key: names[:MAX_PODS] for key, names in pods.items()}
    )
