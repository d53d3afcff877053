"""The tasks that feed the HealthMonitor: one polls each vendor, and one reads the kernel's log."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace

from gpunode.health.monitor import HealthMonitor
from gpunode.health.rules import LOG_OVERRUN
from gpunode.host import aer
from gpunode.host.kmsg import Batch, KernelLog
from gpunode.model import Driver, DriverState, HardwareEvent, Problem, Severity, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.status_store import StatusStore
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


LOG_RETRY_INTERVAL = 10


class KernelLogPoller:
    """Follows the kernel's log, and reports the hardware events in it to the monitor."""

    def __init__(
        self,
        kernel_log: KernelLog,
        vendors: Sequence[Vendor],
        monitor: HealthMonitor,
        statuses: StatusStore,
        clock: Clock,
    ) -> None:
        # This is set once the messages from before the agent's start are read, or cannot be.
        self.is_read = asyncio.Event()
        self._kernel_log = kernel_log
        self._vendors = vendors
        self._monitor = monitor
        self._statuses = statuses
        self._clock = clock

    async def run(self) -> None:
        while True:
            try:
                await self._follow()
            except OSError as error:
                seen = f"the kernel's log is not watched: {describe(error)}"
                fix = (
                    "Give the agent /dev/kmsg and CAP_SYSLOG. Until then, it sees only the events "
                    "that the driver reports directly."
                )
                self._statuses.set_problems(
                    "log", Problem(problem_ids.LOG_UNREADABLE, Severity.WARNING, seen, fix)
                )
                self._statuses.set_source("kernel-log", is_up=False)
            self.is_read.set()
            await self._clock.sleep(LOG_RETRY_INTERVAL)

    async def _follow(self) -> None:
        is_backlog, last_read = True, self._monitor.log_position
        async with contextlib.aclosing(self._kernel_log.follow(self._clock)) as batches:
            async for batch in batches:
                has_gap = batch.has_gap
                if batch.messages and last_read is not None:
                    # If the last message that was read is gone, later ones may be gone too.
                    has_gap, last_read = has_gap or batch.messages[0].position > last_read, None
                if batch.messages or has_gap:
                    self._report_batch(replace(batch, has_gap=has_gap), is_backlog)
                if is_backlog and batch.is_last:
                    is_backlog = False
                    self._statuses.set_problems("log")
                    self._statuses.set_source("kernel-log", is_up=True)
                    self.is_read.set()

    def _report_batch(self, batch: Batch, is_backlog: bool) -> None:
        """Reports the events in the messages that have not been read before."""
        monitor = self._monitor
        found: dict[str, list[HardwareEvent]] = {name: [] for name in monitor.inventories}
        for message in batch.messages:
            if monitor.log_position is not None and message.position <= monitor.log_position:
                continue
            monitor.log_position = message.position
            monitor.unstored_messages += 1
            # The kernel's timestamps drift from the agent's clock, so only the backlog uses them.
            age = max(0, self._clock.now() - message.seconds_since_boot) if is_backlog else 0
            for vendor in self._vendors:
                name, text = vendor.name, message.text
                events = vendor.source.read_log(text) or aer.hardware_events(
                    text, monitor.inventories[name].pci_devices
                )
                found[name] += (
                    replace(event, seconds_ago=age) if age else event for event in events
                )
        if batch.has_gap:
            next(iter(found.values())).append(HardwareEvent(LOG_OVERRUN, None, "log"))
        monitor.report_events(found)
