"""Loads and saves the ledger.

There are two files. The one in /var/lib survives a power cut. The copy in /run never waits for a
disk, so it can be written before kubelet is told of a fault. The higher revision is loaded.
"""

import contextlib
import posixpath
import zlib
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

from gpunode.health.decoding import FORMAT, STORED_NAMES, decode
from gpunode.health.ledger import Ledger
from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.files import remove_temporary_files
from gpunode.util.root import RUNTIME_DIRECTORY, Root
from gpunode.util.state_file import StateFile, StateFileError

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
