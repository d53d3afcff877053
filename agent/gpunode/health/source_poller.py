"""The tasks that feed the HealthMonitor: one polls each vendor, and one reads the kernel's log."""

import asyncio
import contextlib
from dataclasses import replace

from gpunode.health.monitor import HealthMonitor
from gpunode.model import Driver, DriverState, Problem, Severity, problem_ids
from gpunode.util.errors import describe
from gpunode.util.tasks import first_of
from gpunode.vendors.interface import SourceContext, Vendor

# How long the first poll waits for the kernel's log to be read.
LOG_TIMEOUT = 10


class SourcePoller:
    """Runs one vendor's source, except during a pause, and reports each poll to the monitor."""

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
                    self._report_no_gpus(DriverState.PAUSED)
                    await ledgers.until(lambda ledger: not ledger.maintenance)
                    self._report_no_gpus(DriverState.STARTING)
                await first_of(self._poll(), ledgers.until(lambda ledger: ledger.maintenance))
        except Exception as error:
            seen = f"the GPUs are not being watched: {describe(error)}"
            fix = "gpunode keeps trying. If this persists, report it with `gpunode bundle`."
            problem = Problem(problem_ids.AGENT_UNWATCHED, Severity.FAULT, seen, fix)
            self._report_no_gpus(DriverState.FAILED, problem)
            raise

    async def _poll(self) -> None:
        async with contextlib.aclosing(self._vendor.source.observe(self._context)) as inventories:
            async for inventory in inventories:
                # Kubelet's first list must include the faults logged while the agent was stopped.
                if not self._log_is_read.is_set():
                    await first_of(self._log_is_read.wait(), self._context.clock.sleep(LOG_TIMEOUT))
                    self._log_is_read.set()
                self._monitor.report_poll(inventory)

    def _report_no_gpus(self, state: DriverState, *problems: Problem) -> None:
        last = self._monitor.inventories[self._vendor.name]
        self._monitor.report_poll(replace(last, driver=Driver(state), gpus=(), problems=problems))
