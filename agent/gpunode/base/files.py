import os
import tempfile
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old file or the whole new one, never a part."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            os.fchmod(descriptor, 0o644)
            file.write(text)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def make_public_directory(path: Path) -> None:
    """Create a directory that every user may read, whatever the umask."""
    if not path.is_dir():
        make_public_directory(path.parent)
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
