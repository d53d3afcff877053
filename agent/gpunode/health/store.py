"""Loads and saves the ledger, and decides when it is written.

There are two files. The one in /var/lib survives a power cut. The copy in /run never waits for a
disk, so it can be written before kubelet is told of a fault. The higher revision is loaded.
"""

import asyncio
import contextlib
import posixpath
import zlib
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path

from gpunode.health.decoding import FORMAT, STORED_NAMES, decode
from gpunode.health.ledger import Ledger
from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.files import remove_temporary_files
from gpunode.util.root import RUNTIME_DIRECTORY, Root
from gpunode.util.state_file import StateFile, StateFileError
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of, in_thread
from gpunode.util.watchable import Watchable

LEDGER = "/var/lib/gpunode/health.json"
# Only root may read the ledger, because it names other users' processes.
MODE = 0o600


class LedgerStore:
    """Reads and writes the ledger's file and its copy."""

    def __init__(self, root: Root, host_path: str = LEDGER) -> None:
        self.path = root.path(host_path)
        self.copy = root.path(f"{RUNTIME_DIRECTORY}/{posixpath.basename(host_path)}")
        self._file = StateFile(self.path, Ledger, FORMAT, MODE, stored_names=STORED_NAMES)
        self._copy = replace(self._file, path=self.copy, is_durable=False)
        self._revision = 0
        # Why each damaged file could not be read.
        self._damage: dict[Path, str] = {}

    def peek(self) -> Ledger:
        """Returns the newest readable ledger. It changes no file, so any process may call it."""
        found = []
        for file in (self._file, self._copy):
            try:
                if document := file.read():
                    with file.decoding():
                        found.append(decode(document))
            except StateFileError as error:
                self._damage[file.path] = error.cause
        self._revision, ledger = max(found, key=itemgetter(0), default=(0, Ledger()))
        return ledger

    def open(self) -> Ledger:
        """Returns the newest readable ledger, and renames damaged files. This is for the agent."""
        ledger = self.peek()
        for path in (self.path, self.copy):
            with contextlib.suppress(OSError):
                remove_temporary_files(path)
                if path in self._damage:
                    path.replace(_damaged_name(path))
                    self._damage[_damaged_name(path)] = self._damage.pop(path)
        return ledger

    @property
    def found_damage(self) -> bool:
        """Whether this process has found a file that it could not read."""
        return bool(self._damage)

    def damage(self) -> Problem | None:
        """Returns a problem for as long as a damaged file exists, even after a restart."""
        renamed = filter(Path.exists, map(_damaged_name, (self.path, self.copy)))
        not_renamed = [path for path in (self.path, self.copy) if path in self._damage]
        for path in (*renamed, *not_renamed):
            cause = f" ({self._damage[path]})" if path in self._damage else ""
            seen = f"a ledger could not be read{cause}, so earlier faults may be forgotten: {path}"
            fix = "Quarantine any GPU that you know to be bad, then delete that file."
            return Problem(problem_ids.LEDGER_DAMAGED, Severity.WARNING, seen, fix)
        return None

    def encode(self, ledger: Ledger) -> str:
        """Returns the ledger as JSON, with the next revision number and a checksum."""
        self._revision += 1
        text = self._file.encode(ledger, revision=self._revision)
        return f'{text[:-1]}, "crc32": {zlib.crc32(text.encode())}}}\n'

    def write_copy(self, text: str) -> None:
        self._copy.write(text)

    def write(self, text: str) -> None:
        self._file.write(text)


def _damaged_name(path: Path) -> Path:
    return path.with_name(f"{path.name}.damaged")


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
        self._latest = self._queued = Ledger()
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
        if _urgent_fields(ledger) != _urgent_fields(self._queued):
            self._queue_write()

    async def flush(self) -> bool:
        """Writes the latest ledger, and returns whether it reached the disk in time."""
        self._queue_write()
        written = self._written.until(lambda text: text is self._pending.value)
        await first_of(written, self._clock.sleep(FLUSH_TIMEOUT))
        return self._written.value is self._pending.value

    async def run(self) -> None:
        await first_of(self._write_to_disk(), self._queue_periodically())

    def _queue_write(self) -> None:
        """Writes the latest ledger to /run, and queues it for the disk."""
        if self._latest != self._queued:
            self._queued = self._latest
            self._pending.set(self._store.encode(self._queued))
            # The write to the disk follows, and reports its own failure.
            with contextlib.suppress(OSError):
                self._store.write_copy(self._pending.value)

    async def _queue_periodically(self) -> None:
        while True:
            await self._clock.sleep(BATCH_INTERVAL)
            self._queue_write()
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
