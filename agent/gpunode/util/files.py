import glob
import os
import stat
import tempfile
from pathlib import Path


def write_atomically(path: Path, text: str, mode: int | None = None, durable: bool = True) -> None:
    """Readers see the old file or the whole new one: if `durable`, even after a power cut.

    A link is written through, and a file that is there keeps its owner and mode.
    """
    path = Path(os.path.realpath(path))
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            usual_mode = 0o644
            if path.exists():
                old = path.stat()
                os.fchown(descriptor, old.st_uid, old.st_gid)
                usual_mode = stat.S_IMODE(old.st_mode)
            os.fchmod(descriptor, usual_mode if mode is None else mode)
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
            if durable:
                os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
    if durable:
        _sync_directory(path.parent)


def remove_unfinished(path: Path) -> None:
    """Delete what `write_atomically` left beside the file when it was killed."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*"):
        leftover.unlink(missing_ok=True)


def read_exactly(path: Path) -> str | None:
    """Text that `write_atomically` turns back into the same bytes. None if there is no file."""
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except FileNotFoundError:
        return None


def make_public_directory(path: Path) -> None:
    """Create a directory that every user may read, whatever the umask."""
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
