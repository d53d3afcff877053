"""The ledger's two files: one that outlasts a power cut, and a copy that never waits for a disk.

The copy, in /run, is written before kubelet hears of a fault. Whichever is newer counts.
"""

import contextlib
import posixpath
import zlib
from dataclasses import replace
from pathlib import Path

from gpunode.health.decoding import FORMAT, STORED_NAMES, decode
from gpunode.health.ledger import Ledger
from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.files import remove_unfinished
from gpunode.util.root import RUNTIME_DIRECTORY, Root
from gpunode.util.state_file import StateFile, StateFileError

LEDGER = "/var/lib/gpunode/health.json"
# It names other users' processes.
MODE = 0o600


class LedgerStore:
    def __init__(self, root: Root, host_path: str = LEDGER) -> None:
        self.path = root.path(host_path)
        self.copy = root.path(f"{RUNTIME_DIRECTORY}/{posixpath.basename(host_path)}")
        self._file = StateFile(self.path, Ledger, FORMAT, MODE, stored_names=STORED_NAMES)
        self._copy = replace(self._file, path=self.copy, is_durable=False)
        self._revision = 0
        self._damage: dict[Path, str] = {}

    def peek(self) -> Ledger:
        """The newest ledger that can be read. It changes nothing, so any process may call it."""
        found = [(0, Ledger())]
        for file in (self._file, self._copy):
            try:
                if document := file.read():
                    with file.decoding():
                        found.append(decode(document))
            except StateFileError as error:
                self._damage[file.path] = error.cause
        self._revision, ledger = max(found, key=lambda each: each[0])
        return ledger

    def open(self) -> Ledger:
        """For the agent: as `peek`, and sets aside what cannot be read."""
        ledger = self.peek()
        for path in (self.path, self.copy):
            with contextlib.suppress(OSError):
                remove_unfinished(path)
                if path in self._damage:
                    path.replace(_set_aside(path))
                    self._damage[_set_aside(path)] = self._damage.pop(path)
        return ledger

    @property
    def found_damage(self) -> bool:
        return bool(self._damage)

    def damage(self) -> Problem | None:
        """Reported for as long as a file that was set aside lies there, over restarts too."""
        set_aside = [
            place for path in (self.path, self.copy) if (place := _set_aside(path)).exists()
        ]
        immovable = [path for path in (self.path, self.copy) if path in self._damage]
        for path in (*set_aside, *immovable):
            cause = f" ({self._damage[path]})" if path in self._damage else ""
            seen = f"a ledger could not be read{cause}, so earlier faults may be forgotten: {path}"
            fix = "Quarantine any GPU that you know to be bad, then delete that file."
            return Problem(problem_ids.LEDGER_DAMAGED, Severity.WARNING, seen, fix)
        return None

    def encode(self, ledger: Ledger) -> str:
        self._revision += 1
        text = self._file.encode(ledger, revision=self._revision)
        return f'{text[:-1]}, "crc32": {zlib.crc32(text.encode())}}}\n'

    def write_copy(self, text: str) -> None:
        self._copy.write(text)

    def write(self, text: str) -> None:
        self._file.write(text)


def _set_aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.damaged")
