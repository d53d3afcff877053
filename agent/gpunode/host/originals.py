"""Writes host files, and remembers what was there before so that it can be put back."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePosixPath

from gpunode.base.errors import GpunodeError
from gpunode.base.files import make_public_directory, read_exactly, write_atomically
from gpunode.base.root import Root
from gpunode.host.changes import FileChange

STATE_DIRECTORY = "/var/lib/gpunode"
FORMAT = 1


@dataclass(frozen=True)
class Original:
    """A file before our first change (None: absent), and as we last wrote it."""

    before: str | None
    written: str
    made_directories: list[str]


class Originals:
    """One command's record. It is saved before each file is, so a crash loses no original."""

    def __init__(self, root: Root, owner: str) -> None:
        self._root = root
        self._file = root.path(f"{STATE_DIRECTORY}/{owner}-originals.json")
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
        text = read_exactly(self._file)
        if text is None:
            return {}
        try:
            record = json.loads(text)
            if record["format"] != FORMAT:
                raise GpunodeError(f"{self._file} was written by a newer gpunode: use that one")
            return {path: Original(**values) for path, values in record["files"].items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise GpunodeError(
                f"{self._file} is damaged. It holds the originals of the files that gpunode "
                "changed: mend it, or move it away to keep those files as they are."
            ) from None

    def _save(self) -> None:
        if self.files:
            files = {path: asdict(original) for path, original in self.files.items()}
            make_public_directory(self._file.parent)
            # Private, since an original may hold a password.
            write_atomically(self._file, json.dumps({"format": FORMAT, "files": files}), 0o600)
        else:
            self._file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                self._file.parent.rmdir()
