"""Has a daemon running for each GPU that is shared through one, and for no other."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from gpunode.base.clock import Clock
from gpunode.base.errors import GpunodeError, describe
from gpunode.base.latest import Latest
from gpunode.base.tasks import cancel, first_of, in_thread
from gpunode.hardware.vendor import Multiplexer
from gpunode.model import Gpu, Problem, Severity

CHECK_INTERVAL = 5


class MpsKeeper:
    def __init__(self, multiplexer: Multiplexer, clock: Clock) -> None:
        self._multiplexer = multiplexer
        self._clock = clock
        # By a GPU's ID: its replicas, or None to leave its daemon as it is.
        self._wanted = Latest[Mapping[str, int | None] | None](None)
        self._gpus: Mapping[str, Gpu] = {}
        # By a GPU's ID: the replicas that its daemon was last checked for, and what is wrong.
        self._checked: dict[str, tuple[int, Problem | None]] = {}
        self.started = set(multiplexer.started())

    def want(self, gpus: Mapping[str, Gpu], replicas: Mapping[str, int | None]) -> None:
        self._gpus = gpus
        if replicas != self._wanted.value:
            self._wanted.set(replicas)

    def is_checked(self, gpu_id: str, replicas: int) -> bool:
        return gpu_id in self._checked and self._checked[gpu_id][0] == replicas

    def fault(self, gpu_id: str) -> Problem | None:
        return self._checked[gpu_id][1] if gpu_id in self._checked else None

    async def run(self, on_change: Callable[[], None]) -> None:
        """Each GPU has a task of its own, so that a daemon which hangs holds up no other."""
        tasks: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                wanted = await self._wanted.until(lambda wanted: wanted is not None) or {}
                for gpu_id in {*wanted, *self.started} - tasks.keys():
                    tasks[gpu_id] = asyncio.create_task(self._keep(gpu_id, on_change))
                ended = (
                    [asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)]
                    if tasks
                    else []
                )
                await first_of(self._wanted.changed_from(wanted), *ended)
                for gpu_id in [gpu_id for gpu_id, task in tasks.items() if task.done()]:
                    tasks.pop(gpu_id).result()
        finally:
            await cancel(*tasks.values())

    async def _keep(self, gpu_id: str, on_change: Callable[[], None]) -> None:
        while gpu_id in (wanted := self._wanted.value or {}) or gpu_id in self.started:
            before = self._checked.get(gpu_id), gpu_id in self.started
            if gpu_id not in wanted:
                await self._stop(gpu_id)
            elif replicas := wanted[gpu_id]:
                await self._check(self._gpus[gpu_id], replicas)
            if before != (self._checked.get(gpu_id), gpu_id in self.started):
                on_change()
            await first_of(self._wanted.changed_from(wanted), self._clock.sleep(CHECK_INTERVAL))
        self._checked.pop(gpu_id, None)

    async def _check(self, gpu: Gpu, replicas: int) -> None:
        fault = None
        try:
            await in_thread(partial(self._multiplexer.keep_running, gpu, replicas))
        except (GpunodeError, OSError) as error:
            fault = _failed(f"does not work for GPU {gpu.index}", gpu.id, error)
        self._checked[gpu.id] = replicas, fault
        self.started |= {gpu.id} & {*self._multiplexer.started()}

    async def _stop(self, gpu_id: str) -> None:
        self._checked.pop(gpu_id, None)
        try:
            await in_thread(partial(self._multiplexer.stop, gpu_id))
        except (GpunodeError, OSError) as error:
            self._checked[gpu_id] = 0, _failed(f"cannot be stopped for {gpu_id}", gpu_id, error)
        else:
            self.started.discard(gpu_id)


def _failed(what: str, gpu_id: str, error: Exception) -> Problem:
    fix = f"Read `journalctl -u gpunode-mps@{gpu_id}`. gpunode keeps trying."
    return Problem("mps.failed", Severity.FAULT, f"MPS {what}: {describe(error)}", fix)
