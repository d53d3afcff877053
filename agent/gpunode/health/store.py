"""The ledger's two files: one that outlasts a power cut, and a copy that never waits for a disk.

The copy, in /run, is written before kubelet hears of a fault. Whichever is newer counts.
"""

import contextlib
import json
import posixpath
import stat
import zlib
from pathlib import Path

from gpunode.base.errors import describe
from gpunode.base.files import make_public_directory, remove_unfinished, write_atomically
from gpunode.base.root import RUNTIME_DIRECTORY, Root
from gpunode.health.decoding import FORMAT, decode
from gpunode.health.ledger import Ledger
from gpunode.model import Problem, Severity

LEDGER = "/var/lib/gpunode/health.json"
# It names other users' processes.
MODE = 0o600
MAX_BYTES = 16 * 1024 * 1024


class Store:
    def __init__(self, root: Root, host_path: str = LEDGER) -> None:
        self.path = root.path(host_path)
        self.copy = root.path(f"{RUNTIME_DIRECTORY}/{posixpath.basename(host_path)}")
        self._revision = 0
        self._damage: dict[Path, str] = {}

    def peek(self) -> Ledger:
        """The newest ledger that can be read. It changes nothing, so any process may call it."""
        found = [(0, Ledger())]
        for path in (self.path, self.copy):
            try:
                found.append(decode(_read(path)))
            except (FileNotFoundError, NotADirectoryError):
                pass
            except (OSError, ValueError, RecursionError) as error:
                self._damage[path] = describe(error)[:200]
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
            return Problem("ledger.damaged", Severity.WARNING, seen, fix)
        return None

    def encode(self, ledger: Ledger) -> str:
        self._revision += 1
        document = {"format": FORMAT, "revision": self._revision, **vars(ledger)}
        text = json.dumps(document, default=vars)
        return f'{text[:-1]}, "crc32": {zlib.crc32(text.encode())}}}\n'

    def write_copy(self, text: str) -> None:
        make_public_directory(self.copy.parent)
        write_atomically(self.copy, text, MODE, durable=False)

    def write(self, text: str) -> None:
        make_public_directory(self.path.parent)
        write_atomically(self.path, text, MODE)


def _set_aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.damaged")


def _read(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("not a file")
    if status.st_size > MAX_BYTES:
        raise ValueError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
    return path.read_bytes()
