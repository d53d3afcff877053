"""The root directory under which every host path is found. Tests and the demo replace it."""

import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

RUNTIME_DIRECTORY = "/run/gpunode"
# Holds the files that running pods use, and so is kept when the package is purged.
PODS_DIRECTORY = "/run/gpunode-pods"
MAX_LINKS = 40


# The result is cached, since every poll joins the same paths and pathlib is slow.
@lru_cache(maxsize=512)
def _joined(directory: Path, host_path: str) -> Path:
    return directory / host_path.lstrip("/")


@dataclass(frozen=True)
class Root:
    """Reads the host's files by their host paths, such as `/proc/devices`."""

    directory: Path = Path("/")

    @property
    def is_real(self) -> bool:
        return self.directory == Path("/")

    def path(self, host_path: str) -> Path:
        """Returns the location of a host path under this root."""
        return _joined(self.directory, host_path)

    def exists(self, host_path: str) -> bool:
        return os.access(self.path(host_path), os.F_OK)

    def read(self, host_path: str) -> str | None:
        """Returns the stripped text of a small kernel file, or None if it cannot be read.

        It does not raise, so that one unreadable file loses only that value.
        """
        try:
            return self.path(host_path).read_text(errors="replace").strip()
        except OSError:
            return None

    def read_error(self, host_path: str) -> int | None:
        """Returns the errno with which reading the file fails, or None if it can be read."""
        try:
            self.path(host_path).read_bytes()
        except OSError as error:
            return error.errno
        return None

    def read_all(self, host_paths: Iterable[str]) -> str:
        """Returns the text of each readable file, under a heading with its path."""
        texts = ((path, self.read(path)) for path in host_paths)
        return "".join(f"== {path}\n{text}\n" for path, text in texts if text is not None)

    def names(self, host_path: str) -> list[str] | None:
        """Returns the sorted names in a directory, or None if it cannot be listed."""
        try:
            return sorted(os.listdir(self.path(host_path)))  # noqa: PTH208 (no Path per entry)
        except OSError:
            return None

    def resolve(self, host_path: str) -> str:
        """Returns the host path to which a symlink finally leads, without leaving the root."""
        for _ in range(MAX_LINKS):
            try:
                target = str(self.path(host_path).readlink())
            except OSError:
                break
            host_path = os.path.normpath(Path(host_path).parent / target)
        return host_path

    def device_number(self, host_path: str) -> int | None:
        """Returns the number of the character device at this path, or None if there is none."""
        try:
            status = self.path(host_path).stat()
        except OSError:
            return None
        return status.st_rdev if stat.S_ISCHR(status.st_mode) else None

    def make_device(self, host_path: str, number: int) -> None:
        """Creates a character device node that only its owner may use."""
        try:
            os.mknod(self.path(host_path), stat.S_IFCHR | 0o600, number)
        except OSError as error:
            # Unlike Python's other file functions, os.mknod leaves the path out of its error.
            error.filename = str(self.path(host_path))
            raise
