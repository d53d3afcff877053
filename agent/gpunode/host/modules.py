"""Kernel modules."""

import os
import subprocess

from gpunode.base.errors import GpunodeError, describe
from gpunode.base.root import Root

MODPROBE = "/sbin/modprobe"
LOAD_TIMEOUT = 100


def is_loaded(root: Root, module: str) -> bool:
    return root.exists(f"/sys/module/{module.replace('-', '_')}")


def fingerprint(root: Root) -> object:
    """Changes when a module is installed, or when one with devices is loaded or unloaded."""
    index = root.path(f"/lib/modules/{os.uname().release}/modules.dep")
    return root.read("/proc/devices"), index.stat().st_mtime_ns if index.exists() else None


def load(root: Root, module: str) -> None:
    try:
        done = subprocess.run(
            [root.path(MODPROBE), module],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=LOAD_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GpunodeError(f"cannot load {module}: {describe(error)}") from None
    if done.returncode:
        raise GpunodeError(f"cannot load {module}: {' '.join(done.stderr.split())}")
