"""Identifies a build of the code, since the version number changes only with a release."""

import hashlib
import zipfile
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parent.parent


def build_id(package: Path | zipfile.Path = PACKAGE) -> str:
    """Returns a digest of the package's files, whether they are in a directory or a payload."""
    return hashlib.sha256(repr(sorted(_digests(package, ""))).encode()).hexdigest()[:12]


def _digests(directory: Path | zipfile.Path, prefix: str) -> Iterator[tuple[str, str]]:
    for entry in directory.iterdir():
        if not entry.is_dir():
            yield prefix + entry.name, hashlib.sha256(entry.read_bytes()).hexdigest()
        elif entry.name != "__pycache__":
            yield from _digests(entry, f"{prefix}{entry.name}/")
