"""Reads a runtime's configuration files exactly, and within limits."""

import stat

from gpunode.util.errors import GpunodeError
from gpunode.util.files import read_exactly
from gpunode.util.root import Root

MAX_BYTES = 512 * 1024


class ConfigError(GpunodeError):
    """The runtime's configuration is broken, or cannot be changed safely."""


def read_config(root: Root, path: str) -> str | None:
    try:
        status = root.path(path).stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise ConfigError(f"{path} is not a regular file")
    if status.st_size > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB")
    return read_exactly(root.path(path))
