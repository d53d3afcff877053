"""Decides when the ledger is written."""

import asyncio
import contextlib
from functools import partial

from gpunode.health.ledger import Ledger
from gpunode.health.store import LedgerStore
from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of, in_thread
from gpunode.util.watchable import Watchable

BATCH_INTERVAL = 10
RETRY_INTERVAL = 2
SLOW_WRITE_SECONDS = 10
FLUSH_TIMEOUT = 3


class LedgerWriter:
    """Saves the ledger at once when a verdict changes, and otherwise every BATCH_INTERVAL."""

    def __init__(self, store: LedgerStore, statuses: StatusStore, clock: Clock) -> None:
        self._store = store
        self._statuses = statuses
        self._clock = clock
        self.damage: Problem | None = None
        self._latest = self._staged = Ledger()
        # The JSON that should be on the disk, and the JSON that is.
        self._pending = Watchable("")
        self._written = Watchable("")

    @property
    def new_damage(self) -> Problem | None:
        """The damage, if `open` found it, as opposed to an earlier run of the agent."""
        return self.damage if self._store.found_damage else None

    def open(self) -> Ledger:
        """Returns the stored ledger, and reports any damaged file."""
        self._latest = self._store.open()
        self._check_for_damage()
        return self._latest

    def save(self, ledger: Ledger) -> None:
        """Schedules the ledger to be written. This never waits for the disk, and never fails."""
        self._latest = ledger
        if _urgent_fields(ledger) != _urgent_fields(self._staged):
            self._stage()

    async def flush(self) -> bool:
        """Writes the latest ledger, and returns whether it reached the disk in time."""
        self._stage()
        written = self._written.until(lambda text: text is self._pending.value)
        await first_of(written, self._clock.sleep(FLUSH_TIMEOUT))
        return self._written.value is self._pending.value

    async def run(self) -> None:
        await first_of(self._write_to_disk(), self._stage_periodically())

    def _stage(self) -> None:
        """Writes the latest ledger to /run, and queues it for the disk."""
        if self._latest != self._staged:
            self._staged = self._latest
            self._pending.set(self._store.encode(self._staged))
            # The write to the disk follows, and reports its own failure.
            with contextlib.suppress(OSError):
                self._store.write_copy(self._pending.value)

    async def _stage_periodically(self) -> None:
        while True:
            await self._clock.sleep(BATCH_INTERVAL)
            self._stage()
            self._check_for_damage()

    def _check_for_damage(self) -> None:
        self.damage = self._store.damage()
        self._statuses.set_problems("ledger damage", self.damage)

    async def _write_to_disk(self) -> None:
        while True:
            text = await self._pending.until(lambda text: text is not self._written.value)
            try:
                await first_of(in_thread(partial(self._store.write, text)), self._report_slowness())
            except OSError as error:
                self._report(error.strerror or describe(error))
                await self._clock.sleep(RETRY_INTERVAL)
            else:
                self._written.set(text)
                self._statuses.set_problems("ledger")

    async def _report_slowness(self) -> None:
        await self._clock.sleep(SLOW_WRITE_SECONDS)
        self._report(f"the disk has not answered in {SLOW_WRITE_SECONDS} s")
        await asyncio.Event().wait()

    def _report(self, cause: str) -> None:
        seen = f"{self._store.path} cannot be written, so a reboot would forget faults: {cause}"
        fix = "Free some space there, or repair the disk. GPUs are still withdrawn as usual."
        self._statuses.set_problems(
            "ledger", Problem(problem_ids.LEDGER_UNWRITABLE, Severity.WARNING, seen, fix)
        )


def _urgent_fields(ledger: Ledger) -> object:
    """Returns the parts of the ledger that a verdict or a GPU's pool depends on."""
    records = [
        (
            (gpu.key, gpu.pci_address, gpu.product, gpu.topology),
            (gpu.expected, gpu.in_service, gpu.excused, [*gpu.unmatched_events]),
            [(fault.key, fault.awaits_reset, fault.proof, fault.caused_by) for fault in gpu.faults],
        )
        for gpu in ledger.records
    ]
    return ledger.boot_id, ledger.maintenance, records
