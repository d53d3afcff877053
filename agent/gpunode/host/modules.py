"""Loads kernel modules, and inspects those that are loaded or on disk."""

import os

from gpunode.host import programs
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

LOAD_TIMEOUT = 100


def is_loaded(root: Root, module: str) -> bool:
    return root.exists(f"/sys/module/{module.replace('-', '_')}")


def fingerprint(root: Root) -> object:
    """Returns a value that changes when a module is installed, or a driver is loaded or unloaded.

    Only drivers that register devices in /proc/devices are noticed.
    """
    index = root.path(f"/lib/modules/{os.uname().release}/modules.dep")
    return root.read("/proc/devices"), index.stat().st_mtime_ns if index.exists() else None


def load(root: Root, module: str) -> None:
    try:
        programs.run(root, "modprobe", module, timeout=LOAD_TIMEOUT)
    except programs.ProgramError as error:
        raise GpunodeError(f"cannot load {module}: {error}") from None
