"""Reads the kernel's log for the HealthMonitor."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace

from gpunode.health.monitor import HealthMonitor
from gpunode.health.rules import LOG_OVERRUN
from gpunode.host import aer
from gpunode.host.kmsg import Batch, KernelLog
from gpunode.model import HardwareEvent, Problem, Severity, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.status_store import StatusStore
from gpunode.vendors.interface import Vendor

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
        monitor.hear(found)
