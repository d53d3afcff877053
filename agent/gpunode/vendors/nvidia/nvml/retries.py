"""Retries each unreadable GPU in the background, on a schedule of its own."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection

from gpunode.util.clock import Clock
from gpunode.util.deadline import CHECK_INTERVAL
from gpunode.util.tasks import cancel, first_of
from gpunode.util.text import counted
from gpunode.util.worker_client import StuckWorkers
from gpunode.vendors.nvidia.nvml.client import GpuIndex, NvmlWorker

log = logging.getLogger(__name__)

# The seconds before the first retry. The interval then doubles, because each attempt at a GPU that
# cannot initialise may stall the driver.
FIRST_RETRY = 8
MAX_RETRY_INTERVAL = 3600
# The seconds that a poll waits for the retries after a release. `gpunode release` waits 5 s for
# that poll, so it can still report the result.
RELEASE_WAIT = 3
# A busy host extends the wait up to this limit, because a poll that finds the GPU unreadable undoes
# the release.
MAX_RELEASE_WAIT = 10

# A GPU that NVML lists, or the PCI address of one that it does not.
RetryTarget = GpuIndex | str


class Retries:
    """One background task for each unreadable GPU, which ends when the GPU responds again."""

    def __init__(
        self,
        attempt: Callable[
            [RetryTarget, float, Callable[[float], None]], Awaitable[NvmlWorker | None]
        ],
        on_recovery: Callable[[], None],
        stuck: StuckWorkers,
        clock: Clock,
    ) -> None:
        """`attempt` tries one GPU, and returns the worker that read it, or None.

        Its arguments are the GPU, the current retry interval, and a function that it calls with the
        seconds for which a busy host has delayed the worker.
        """
        self._attempt = attempt
        self._on_recovery = on_recovery
        self._stuck = stuck
        self._clock = clock
        self._tasks: dict[RetryTarget, asyncio.Task[NvmlWorker]] = {}
        # The longest time for which a busy host has delayed an attempt since the last release.
        self._delay = 0.0

    async def set_targets(self, targets: Collection[RetryTarget]) -> None:
        """Retries these GPUs from now on, and stops retrying any others."""
        await self._cancel([target for target in self._tasks if target not in targets])
        for target in targets:
            if target not in self._tasks:
                self._tasks[target] = asyncio.create_task(self._retry(target))

    async def try_now(self) -> None:
        """Retries every GPU at once, restarts its schedule, and waits briefly for the results."""
        waiting = [target for target, task in self._tasks.items() if not task.done()]
        if waiting:
            log.info("after a release, trying %s again", counted(len(waiting), "unreadable GPU"))
        await self._cancel(waiting)
        self._delay = 0
        attempted = {target: asyncio.Event() for target in waiting}
        for target, event in attempted.items():
            self._tasks[target] = asyncio.create_task(self._retry(target, event))

        async def all_attempts() -> None:
            for event in attempted.values():
                await event.wait()

        async def timeout() -> None:
            began = self._clock.now()
            while self._clock.now() - began < min(RELEASE_WAIT + self._delay, MAX_RELEASE_WAIT):
                await self._clock.sleep(CHECK_INTERVAL)

        await first_of(all_attempts(), timeout())

    def take_recovered(self) -> dict[RetryTarget, NvmlWorker]:
        """Returns the GPUs that respond again, each with a worker that the caller must stop."""
        recovered = [target for target, task in self._tasks.items() if task.done()]
        return {target: self._tasks.pop(target).result() for target in recovered}

    def _note_delay(self, seconds: float) -> None:
        self._delay = max(self._delay, seconds)

    async def _cancel(self, targets: Collection[RetryTarget]) -> None:
        tasks = [self._tasks.pop(target) for target in targets]
        await cancel(*tasks)
        for task in tasks:
            if not task.cancelled():
                await task.result().stop()

    async def _retry(
        self, target: RetryTarget, attempted: asyncio.Event | None = None
    ) -> NvmlWorker:
        """Returns the first worker that reads the GPU.

        If `attempted` is given, the first attempt is made at once, and the event is set after it.
        """
        worker, interval = None, FIRST_RETRY
        if attempted:
            worker = await self._attempt(target, interval, self._note_delay)
            attempted.set()
        while worker is None:
            await self._clock.sleep(interval)
            # While one worker is stuck on this GPU, another would only get stuck too.
            if not self._stuck.pids(target):
                worker = await self._attempt(target, interval, self._note_delay)
                interval = min(2 * interval, MAX_RETRY_INTERVAL)
        self._on_recovery()
        return worker
