"""Writes host files, and remembers what was there before so that it can be put back."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from gpunode.host.changes import FileChange
from gpunode.util.errors import GpunodeError
from gpunode.util.files import make_public_directory, read_exactly, write_atomically
from gpunode.util.root import Root
from gpunode.util.state_file import StateFile, StateFileError, UnknownFormatError

STATE_DIRECTORY = "/var/lib/gpunode"


@dataclass(frozen=True)
class Original:
    """A file before our first change (None: absent), and as we last wrote it."""

    before: str | None
    written: str
    made_directories: list[str]


@dataclass(frozen=True)
class _StoredOriginals:
    files: dict[str, Original]


class Originals:
    """One command's record. It is saved before each file is, so a crash loses no original."""

    def __init__(self, root: Root, owner: str) -> None:
        self._root = root
        path = root.path(f"{STATE_DIRECTORY}/{owner}-originals.json")
        # The file is private, since an original may hold a password.
        self._file = StateFile(path, _StoredOriginals, mode=0o600)
        self.files = self._load()

    def write(self, path: str, text: str) -> None:
        missing = [str(up) for up in PurePosixPath(path).parents if not self._root.exists(str(up))]
        known = self.files.get(path)
        before = known.before if known else read_exactly(self._root.path(path))
        self.remember(path, Original(before, text, known.made_directories if known else missing))
        make_public_directory(self._root.path(path).parent)
        write_atomically(self._root.path(path), text)

    def restore(self, path: str) -> None:
        """Put back what was there before our first change, whatever is there now."""
        original = self.files[path]
        if original.before is None:
            self._root.path(path).unlink(missing_ok=True)
            for directory in original.made_directories:
                with contextlib.suppress(OSError):  # Someone else has put files there since.
                    self._root.path(directory).rmdir()
        else:
            write_atomically(self._root.path(path), original.before)
        self.remember(path, None)

    def remember(self, path: str, original: Original | None) -> None:
        self.files = {name: each for name, each in self.files.items() if name != path}
        if original:
            self.files[path] = original
        self._save()

    def converge(self, wanted: Mapping[str, str], dry_run: bool) -> list[FileChange]:
        """For files that are wholly ours: have exactly these, and take back any others."""
        unwanted = {path: each.before for path, each in self.files.items() if path not in wanted}
        changes = [
            FileChange(path, read_exactly(self._root.path(path)), text)
            for path, text in {**wanted, **unwanted}.items()
        ]
        for change in () if dry_run else changes:
            if change.path in unwanted:
                self.restore(change.path)
            elif change.before != change.after:
                self.write(change.path, wanted[change.path])
        return [change for change in changes if change.before != change.after]

    def _load(self) -> dict[str, Original]:
        try:
            stored = self._file.load()
        except UnknownFormatError:
            raise GpunodeError(
                f"{self._file.path} was written by a newer gpunode: use that one"
            ) from None
        except StateFileError as error:
            raise GpunodeError(
                f"{self._file.path} is damaged ({error.cause}). It holds the originals of the "
                "files that gpunode changed. Repair it, or move it away to keep those files as "
                "they are."
            ) from None
        return stored.files if stored else {}

    def _save(self) -> None:
        if self.files:
            self._file.save(_StoredOriginals(self.files))
        else:
            self._file.delete()
            with contextlib.suppress(OSError):
                self._file.path.parent.rmdir()
