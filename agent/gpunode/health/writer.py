"""Gets the ledger onto the disk: a change of verdict at once, mere counts now and then."""

import asyncio
import contextlib
from functools import partial

from gpunode.health import transitions
from gpunode.health.context import HealthContext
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
SLOW_WRITE = 10
FLUSH_DEADLINE = 3


class LedgerWriter:
    def __init__(self, store: LedgerStore, statuses: StatusStore, clock: Clock) -> None:
        self._store = store
        self._statuses = statuses
        self._clock = clock
        self.damage: Problem | None = None
        self._latest = self._sealed = Ledger()
        self._wanted = Watchable("")
        self._written = Watchable("")

    def open(self, context: HealthContext) -> Ledger:
        self._latest = self._store.open()
        self._look_for_damage()
        if self.damage and self._store.found_damage:
            self._latest = transitions.note_damage(self._latest, self.damage, context)
        return self._latest

    def keep(self, ledger: Ledger) -> None:
        """Never waits for the disk, and never fails."""
        self._latest = ledger
        if _essence(ledger) != _essence(self._sealed):
            self._seal()

    async def flush(self) -> bool:
        """Whether all of it has reached the disk."""
        self._seal()
        written = self._written.until(lambda text: text is self._wanted.value)
        await first_of(written, self._clock.sleep(FLUSH_DEADLINE))
        return self._written.value is self._wanted.value

    async def run(self) -> None:
        await first_of(self._write_what_is_sealed(), self._seal_now_and_then())

    def _seal(self) -> None:
        if self._latest != self._sealed:
            self._sealed = self._latest
            self._wanted.set(self._store.encode(self._sealed))
            with contextlib.suppress(OSError):  # The disk has its turn next, and that is reported.
                self._store.write_copy(self._wanted.value)

    async def _seal_now_and_then(self) -> None:
        while True:
            await self._clock.sleep(BATCH_INTERVAL)
            self._seal()
            self._look_for_damage()

    def _look_for_damage(self) -> None:
        self.damage = self._store.damage()
        self._statuses.set_problems("ledger damage", self.damage)

    async def _write_what_is_sealed(self) -> None:
        while True:
            text = await self._wanted.until(lambda text: text is not self._written.value)
            try:
                await first_of(in_thread(partial(self._store.write, text)), self._report_slowness())
            except OSError as error:
                self._report(error.strerror or describe(error))
                await self._clock.sleep(RETRY_INTERVAL)
            else:
                self._written.set(text)
                self._statuses.set_problems("ledger")

    async def _report_slowness(self) -> None:
        await self._clock.sleep(SLOW_WRITE)
        self._report(f"the disk has not answered in {SLOW_WRITE} s")
        await asyncio.Event().wait()

    def _report(self, cause: str) -> None:
        seen = f"{self._store.path} cannot be written, so a reboot would forget faults: {cause}"
        fix = "Free or mend the disk. GPUs are served and withdrawn as usual."
        self._statuses.set_problems(
            "ledger", Problem(problem_ids.LEDGER_UNWRITABLE, Severity.WARNING, seen, fix)
        )


def _essence(ledger: Ledger) -> object:
    """Returns what a verdict or a GPU's pool depends on."""
    facts = [(each.pci_address, each.product, each.topology) for each in ledger.records]
    records = [(r.key, r.expected, r.in_service, r.excused, [*r.awaited]) for r in ledger.records]
    entries = [
        [(e.key, e.awaits_reset, e.proof, e.caused_by) for e in each.entries]
        for each in ledger.records
    ]
    return ledger.boot_id, ledger.maintenance, facts, records, entries
