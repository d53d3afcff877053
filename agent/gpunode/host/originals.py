"""Writes host files, and saves their original text so that a revert can restore it."""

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
    """A file's text before our first change (None if it was absent), and as we last wrote it."""

    before: str | None
    written: str
    # The directories that we created for the file, the deepest first.
    made_directories: list[str]


@dataclass(frozen=True)
class _StoredOriginals:
    """The format of the file that holds the originals."""

    files: dict[str, Original]


def missing_directories(root: Root, path: str) -> list[str]:
    """Returns the directories that writing this file would create, the deepest first."""
    return [parent for parent in map(str, PurePosixPath(path).parents) if not root.exists(parent)]


def remove_file(root: Root, path: str, made_directories: list[str]) -> None:
    """Removes a file, and the directories that were made for it if they are then empty."""
    root.path(path).unlink(missing_ok=True)
    for directory in made_directories:
        with contextlib.suppress(OSError):
            root.path(directory).rmdir()


class Originals:
    """The saved originals of the files that one command, the `owner`, has changed.

    An original is saved before its file is written, so a crash never loses it.
    """

    def __init__(self, root: Root, owner: str) -> None:
        self._root = root
        path = root.path(f"{STATE_DIRECTORY}/{owner}-originals.json")
        # The file is private, since an original may hold a password.
        self._file = StateFile(path, _StoredOriginals, mode=0o600)
        self.files = self._load()

    def write(self, path: str, text: str) -> None:
        """Writes a host file, and saves its original if this is our first change to it."""
        known = self.files.get(path)
        before = known.before if known else read_exactly(self._root.path(path))
        directories = known.made_directories if known else missing_directories(self._root, path)
        self.remember(path, Original(before, text, directories))
        make_public_directory(self._root.path(path).parent)
        write_atomically(self._root.path(path), text)

    def restore(self, path: str) -> None:
        """Restores a file's original, discarding any change that was made since."""
        original = self.files[path]
        if original.before is None:
            remove_file(self._root, path, original.made_directories)
        else:
            write_atomically(self._root.path(path), original.before)
        self.remember(path, None)

    def remember(self, path: str, original: Original | None) -> None:
        """Saves a file's original, or forgets it if `original` is None."""
        self.files = {name: saved for name, saved in self.files.items() if name != path}
        if original:
            self.files[path] = original
        self._save()

    def converge(self, wanted: Mapping[str, str], dry_run: bool) -> list[FileChange]:
        """Writes the `wanted` files, and restores all others that we wrote. Returns the changes.

        This suits only files that are wholly ours, since other people's edits are overwritten.
        """
        unwanted = {path: saved.before for path, saved in self.files.items() if path not in wanted}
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
                f"{self._file.path} was written by a newer gpunode: use that version"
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
