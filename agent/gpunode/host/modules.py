"""Kernel modules."""

import os

from gpunode.host import programs
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

LOAD_TIMEOUT = 100


def is_loaded(root: Root, module: str) -> bool:
    return root.exists(f"/sys/module/{module.replace('-', '_')}")


def fingerprint(root: Root) -> object:
    """Changes when a module is installed, or when one with devices is loaded or unloaded."""
    index = root.path(f"/lib/modules/{os.uname().release}/modules.dep")
    return root.read("/proc/devices"), index.stat().st_mtime_ns if index.exists() else None


def load(root: Root, module: str) -> None:
    try:
        programs.run(root, "modprobe", module, timeout=LOAD_TIMEOUT)
    except programs.ProgramError as error:
        raise GpunodeError(f"cannot load {module}: {error}") from None
