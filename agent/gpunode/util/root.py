"""The one root that every host path hangs off."""

import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

RUNTIME_DIRECTORY = "/run/gpunode"
# What running pods use, and so outlasts a purge.
PODS_DIRECTORY = "/run/gpunode-pods"
MAX_LINKS = 40


@lru_cache(maxsize=512)  # Each poll asks for the same ones, and pathlib is slow.
def _joined(directory: Path, host_path: str) -> Path:
    return directory / host_path.lstrip("/")


@dataclass(frozen=True)
class Root:
    directory: Path = Path("/")

    @property
    def is_real(self) -> bool:
        return self.directory == Path("/")

    def path(self, host_path: str) -> Path:
        return _joined(self.directory, host_path)

    def exists(self, host_path: str) -> bool:
        return os.access(self.path(host_path), os.F_OK)

    def read(self, host_path: str) -> str | None:
        """A small kernel file's text. None if it cannot be had, which costs only that value."""
        try:
            return self.path(host_path).read_text(errors="replace").strip()
        except OSError:
            return None

    def read_error(self, host_path: str) -> int | None:
        """The errno with which a read fails."""
        try:
            self.path(host_path).read_bytes()
        except OSError as error:
            return error.errno
        return None

    def read_all(self, host_paths: Iterable[str]) -> str:
        """Those that can be had, each under its name."""
        texts = ((path, self.read(path)) for path in host_paths)
        return "".join(f"== {path}\n{text}\n" for path, text in texts if text is not None)

    def names(self, host_path: str) -> list[str] | None:
        try:
            return sorted(os.listdir(self.path(host_path)))  # noqa: PTH208 (no Path per entry)
        except OSError:
            return None

    def resolve(self, host_path: str) -> str:
        """Where a link finally leads, with absolute targets kept under the root."""
        for _ in range(MAX_LINKS):
            try:
                target = str(self.path(host_path).readlink())
            except OSError:
                break
            host_path = os.path.normpath(Path(host_path).parent / target)
        return host_path

    def device_number(self, host_path: str) -> int | None:
        """The number of the character device at this path, if there is one."""
        try:
            status = self.path(host_path).stat()
        except OSError:
            return None
        return status.st_rdev if stat.S_ISCHR(status.st_mode) else None

    def make_device(self, host_path: str, number: int) -> None:
        os.mknod(self.path(host_path), stat.S_IFCHR | 0o600, number)
