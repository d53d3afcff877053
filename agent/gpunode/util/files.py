"""Reads and writes files safely."""

import glob
import os
import stat
import tempfile
from pathlib import Path


def write_atomically(path: Path, text: str, mode: int | None = None, durable: bool = True) -> None:
    """Replaces a file so that readers see either the old content or all of the new.

    If `durable`, that holds even after a power cut. A symlink is followed, and an existing file
    keeps its owner and, unless `mode` is given, its mode.
    """
    path = Path(os.path.realpath(path))
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            default_mode = 0o644
            if path.exists():
                old = path.stat()
                os.fchown(descriptor, old.st_uid, old.st_gid)
                default_mode = stat.S_IMODE(old.st_mode)
            os.fchmod(descriptor, default_mode if mode is None else mode)
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
            if durable:
                os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
    if durable:
        _sync_directory(path.parent)


def remove_temporary_files(path: Path) -> None:
    """Deletes the temporary files that a killed `write_atomically` left beside this file."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*"):
        leftover.unlink(missing_ok=True)


def read_exactly(path: Path) -> str | None:
    """Returns a file's text, or None if it is missing. `write_atomically` restores its bytes."""
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except FileNotFoundError:
        return None


def make_public_directory(path: Path) -> None:
    """Creates a directory and its parents, readable by every user whatever the umask."""
    if not path.is_dir():
        make_public_directory(path.parent)
        path.mkdir(exist_ok=True)
        path.chmod(0o755)


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
