import os
import stat
import tempfile
from pathlib import Path


def write_atomically(path: Path, text: str, mode: int | None = None) -> None:
    """Readers see the old file or the whole new one, never a part, even after a power cut.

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
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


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
