"""Runs one vendor's source, unless the agent is paused, and hands on what it observes."""

import asyncio
import contextlib
from dataclasses import replace

from gpunode.health.monitor import HealthMonitor
from gpunode.health.rules import WATCHER_CRASHED
from gpunode.model import Driver, DriverState, Problem, Severity
from gpunode.util.errors import describe
from gpunode.util.tasks import first_of
from gpunode.vendors.interface import SourceContext, Vendor

LOG_PATIENCE = 10


class SourcePoller:
    def __init__(
        self,
        vendor: Vendor,
        context: SourceContext,
        monitor: HealthMonitor,
        log_is_read: asyncio.Event,
    ) -> None:
        self._vendor = vendor
        self._context = context
        self._monitor = monitor
        self._log_is_read = log_is_read

    async def run(self) -> None:
        ledgers = self._monitor.ledgers
        try:
            while True:
                if ledgers.value.maintenance:
                    self._observe_nothing(DriverState.PAUSED)
                    await ledgers.until(lambda ledger: not ledger.maintenance)
                    self._observe_nothing(DriverState.STARTING)
                await first_of(self._watch(), ledgers.until(lambda ledger: ledger.maintenance))
        except Exception as error:
            seen = f"the GPUs are not being watched: {describe(error)}"
            problem = Problem(WATCHER_CRASHED, Severity.FAULT, seen, "gpunode keeps trying.")
            self._observe_nothing(DriverState.FAILED, problem)
            raise

    async def _watch(self) -> None:
        async with contextlib.aclosing(self._vendor.source.observe(self._context)) as observations:
            async for observed in observations:
                # The first list must carry the faults that came while the agent was away.
                if not self._log_is_read.is_set():
                    await first_of(
                        self._log_is_read.wait(), self._context.clock.sleep(LOG_PATIENCE)
                    )
                    self._log_is_read.set()
                self._monitor.observe(observed)

    def _observe_nothing(self, state: DriverState, *problems: Problem) -> None:
        last = self._monitor.observed[self._vendor.name]
        self._monitor.observe(replace(last, driver=Driver(state), gpus=(), problems=problems))
