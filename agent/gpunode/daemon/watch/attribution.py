"""Names the pods that a fault or event befell, while they are still there to be named."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial

from gpunode.base.clock import Clock
from gpunode.base.root import Root
from gpunode.daemon.watch.monitor import Monitor
from gpunode.health import book
from gpunode.health.context import Context
from gpunode.health.ledger import Ledger
from gpunode.model import Gpu, Holding, unit_id_of
from gpunode.plugin.pods import list_holdings

# Kubelet limits how often it is asked, for all of its clients together.
MIN_INTERVAL = 0.25
MAX_PODS = 8

# By a GPU's ID, and one of its instances or None for all of it.
PodsByDevice = Mapping[tuple[str, int | None], list[str]]


class Attribution:
    def __init__(self, root: Root, monitor: Monitor, clock: Clock) -> None:
        self._root = root
        self._monitor = monitor
        self._clock = clock
        self._one_at_a_time = asyncio.Lock()
        self._asked_at = -float("inf")
        self._answer: PodsByDevice | None = None

    async def pods(self) -> PodsByDevice | None:
        """An answer from after this call. Callers that wait together share one."""
        wanted_at = self._clock.now()
        async with self._one_at_a_time:
            if self._asked_at <= wanted_at:
                await self._clock.sleep(max(0, self._asked_at + MIN_INTERVAL - self._clock.now()))
                asked_at = self._clock.now()
                holdings = await list_holdings(self._root, self._clock)
                gpus = self._monitor.snapshots.value.gpus
                self._answer = None if holdings is None else _by_device(holdings, gpus)
                self._asked_at = asked_at
            return self._answer

    async def run(self) -> None:
        while True:
            numbers = _unattributed(await self._monitor.ledgers.until(_unattributed))
            self._monitor.change(partial(_attribute, numbers, await self.pods() or {}))


def _by_device(holdings: Sequence[Holding], gpus: Sequence[Gpu]) -> PodsByDevice:
    slices = {each.id: (gpu.id, each.instance) for gpu in gpus for each in gpu.makeup.slices}
    pods: dict[tuple[str, int | None], dict[str, None]] = {}
    for holding in holdings:
        unit_id = unit_id_of(holding.device_id)
        gpu_id, instance = slices.get(unit_id, (unit_id, None))
        for key in ((gpu_id, None), (gpu_id, instance)):
            pods.setdefault(key, {})[holding.pod] = None
    return {key: list(names) for key, names in pods.items()}


def _unattributed(ledger: Ledger) -> set[int]:
    return {happening.number for happening in ledger.history if happening.pods is None}


def _attribute(numbers: set[int], pods: PodsByDevice, ledger: Ledger, _context: Context) -> Ledger:
    return book.attribute(ledger, numbers, {key: names[:MAX_PODS] for key, names in pods.items()})
