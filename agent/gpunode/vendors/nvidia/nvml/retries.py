"""Tries each GPU that does not answer again, in the background and on a schedule of its own."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection

from gpunode.util.clock import Clock
from gpunode.util.deadline import CHECK_INTERVAL
from gpunode.util.tasks import cancel, first_of
from gpunode.util.text import counted
from gpunode.util.worker_client import StuckWorkers
from gpunode.vendors.nvidia.nvml.client import GpuIndex, Worker

log = logging.getLogger(__name__)

# Each attempt at a GPU that will not initialise may stall the driver, so they grow rare.
FIRST_RETRY = 8
MAX_RETRY_INTERVAL = 3600
# Short enough for `gpunode release`, which waits 5 s for the poll, to report the outcome.
RELEASE_WAIT = 3
# A busy host extends that, since a poll that finds the GPU unreadable undoes the release.
MAX_RELEASE_WAIT = 10

# A GPU that NVML lists, or the PCI address of one that it does not.
Target = GpuIndex | str


class Retries:
    def __init__(
        self,
        attempt: Callable[[Target, float, Callable[[float], None]], Awaitable[Worker | None]],
        on_recovery: Callable[[], None],
        stuck: StuckWorkers,
        clock: Clock,
    ) -> None:
        """`attempt` returns the worker that read a GPU, or None.

        It is also given the present interval, and a function to call with the worker's delay.
        """
        self._attempt = attempt
        self._on_recovery = on_recovery
        self._stuck = stuck
        self._clock = clock
        self._tasks: dict[Target, asyncio.Task[Worker]] = {}
        # The longest that a busy host has held up an attempt since the last release.
        self._delay = 0.0

    async def follow(self, targets: Collection[Target]) -> None:
        """Keeps trying these GPUs, and no others."""
        await self._end([target for target in self._tasks if target not in targets])
        for target in targets:
            if target not in self._tasks:
                self._tasks[target] = asyncio.create_task(self._retry(target))

    async def try_now(self) -> None:
        """Tries every GPU at once, starts its schedule again, and waits briefly for the outcome."""
        waiting = [target for target, task in self._tasks.items() if not task.done()]
        if waiting:
            log.info("after a release, trying %s again", counted(len(waiting), "unreadable GPU"))
        await self._end(waiting)
        self._delay = 0
        tried = {target: asyncio.Event() for target in waiting}
        for target, event in tried.items():
            self._tasks[target] = asyncio.create_task(self._retry(target, event))

        async def all_are_tried() -> None:
            for event in tried.values():
                await event.wait()

        async def time_is_up() -> None:
            began = self._clock.now()
            while self._clock.now() - began < min(RELEASE_WAIT + self._delay, MAX_RELEASE_WAIT):
                await self._clock.sleep(CHECK_INTERVAL)

        await first_of(all_are_tried(), time_is_up())

    def take_recovered(self) -> dict[Target, Worker]:
        """Returns the GPUs that answer again, each with a worker that is now the caller's."""
        recovered = [target for target, task in self._tasks.items() if task.done()]
        return {target: self._tasks.pop(target).result() for target in recovered}

    def _note_delay(self, seconds: float) -> None:
        self._delay = max(self._delay, seconds)

    async def _end(self, targets: Collection[Target]) -> None:
        tasks = [self._tasks.pop(target) for target in targets]
        await cancel(*tasks)
        for task in tasks:
            if not task.cancelled():
                await task.result().stop()

    async def _retry(self, target: Target, tried: asyncio.Event | None = None) -> Worker:
        """With `tried`, the first attempt is made at once, and sets it."""
        worker, interval = None, FIRST_RETRY
        if tried:
            worker = await self._attempt(target, interval, self._note_delay)
            tried.set()
        while worker is None:
            await self._clock.sleep(interval)
            # While one process is stuck on this GPU, another would only join it.
            if not self._stuck.pids(target):
                worker = await self._attempt(target, interval, self._note_delay)
                interval = min(2 * interval, MAX_RETRY_INTERVAL)
        self._on_recovery()
        return worker
