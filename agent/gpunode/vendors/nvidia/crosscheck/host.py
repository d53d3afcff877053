"""Finds NVIDIA's driver on the checked host, and keeps its use from changing the host.

When run as root, NVIDIA's libraries load kernel modules and create device nodes by themselves.
For other users they run the setuid nvidia-modprobe. Dropping capabilities prevents both.
"""

import ctypes
import os
import posixpath
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpunode.host import modules, programs
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.root import Root
from gpunode.util.tasks import in_thread
from gpunode.util.text import listed
from gpunode.util.worker_client import EXIT_GRACE
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.library import SONAME, find_library

CAP_SYS_MODULE, CAP_SYS_ADMIN, CAP_MKNOD = 16, 21, 27
PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 24, 38
CAPABILITY_VERSION_3 = 0x20080522
# GKE and sandboxes mount the driver here, and do not always add it to the ld cache.
MOUNTED_LIBRARIES = ("/usr/local/nvidia/lib64", "/usr/local/nvidia/lib")
SMI_PATHS = (
    "nvidia-smi",
    "/usr/lib/nvidia/current/nvidia-smi",
    "/usr/local/nvidia/bin/nvidia-smi",
)


@dataclass
class CheckedHost:
    """The host whose NVIDIA driver is checked."""

    root: Root
    is_simulated: bool

    def library_directory(self) -> str | None:
        """Returns the directory that holds the NVML library, whether or not the ld cache has it."""
        library = find_library(self.root)
        return posixpath.dirname(library.path) if library else self.uncached_directory()

    def uncached_directory(self) -> str | None:
        """Returns NVML's directory if it is one that the agent would not find by itself."""
        if find_library(self.root):
            return None
        places = (*os.environ.get("LD_LIBRARY_PATH", "").split(":"), *MOUNTED_LIBRARIES)
        absolute = (posixpath.normpath(place) for place in places if place.startswith("/"))
        return next((place for place in absolute if self.root.exists(f"{place}/{SONAME}")), None)

    def nvidia_smi(self) -> Path | None:
        for place in SMI_PATHS:
            if found := programs.find(self.root, place):
                return self.root.path(found)
        on_path = shutil.which("nvidia-smi") if self.root.is_real else None
        return Path(on_path).absolute() if on_path else None

    def nvml_obstacle(self) -> str | None:
        """Returns why NVML and nvidia-smi must not be used here, or None if they may be."""
        root = self.root
        has_control_node = root.device_number(kernel.CONTROL_NODE) is not None
        # Under gVisor the device nodes exist, but /sys/module is empty.
        is_unloaded = bool(root.names("/sys/module")) and not root.exists(kernel.PROC)
        has_driver = kernel.is_loaded(root) or (has_control_node and not is_unloaded)
        if not has_driver and not kernel.find_host_gpus(root):
            return "this host has no NVIDIA GPU"
        if not has_driver:
            return "NVIDIA's kernel module is not loaded, and gpu-check loads none"
        if not has_control_node:
            return (
                f"{kernel.CONTROL_NODE} is missing, and gpu-check creates no device node: "
                "run `gpunode prepare` on a host, or give the container a GPU"
            )
        # NVML would delete an outdated device node in order to replace it.
        if stale := sorted(filter(root.exists, kernel.missing_nodes(root, self._minors()))):
            return f"{listed(stale)} must be replaced first: run `gpunode prepare`"
        may_open = os.access(root.path(kernel.CONTROL_NODE), os.R_OK | os.W_OK)
        if not self.is_simulated and not may_open:
            return f"this user may not open {kernel.CONTROL_NODE}"
        return None

    def cuda_obstacle(self) -> str | None:
        """Returns why cuInit must not be called here, or None if it may be."""
        root = self.root
        if modules.is_loaded(root, kernel.MODULE) and not kernel.is_uvm_loaded(root):
            return f"{kernel.UVM_MODULE} is not loaded, and gpu-check loads no module"
        if root.device_number(kernel.UVM_NODE) is None:
            return f"{kernel.UVM_NODE} is missing, and gpu-check creates no device node"
        return None

    def confine(self) -> str | None:
        """Sets this process up to use the driver. Returns why it must not, if that fails."""
        if directory := self.uncached_directory():
            places = [str(self.root.path(directory)), os.environ.get("LD_LIBRARY_PATH")]
            os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, places))
        try:
            drop_capabilities(CAP_SYS_MODULE, CAP_MKNOD)
        except OSError as error:
            return f"NVIDIA's libraries cannot be kept from loading modules: {describe(error)}"
        return None

    def _minors(self) -> list[int]:
        numbers = (name.removeprefix("nvidia") for name in self.root.names("/dev") or ())
        return [int(number) for number in numbers if number.isdecimal()]


async def run_program(
    command: Sequence[str],
    deadline: float,
    clock: Clock,
    environment: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Runs a program that calls the driver, and returns the process whatever its exit status.

    Raises ProgramError after the deadline, even if the program is stuck and cannot be killed.
    """
    run = partial(
        programs.run, Root(), *command, timeout=deadline, check=False, environment=environment
    )
    try:
        return await clock.within(deadline + EXIT_GRACE, in_thread(run))
    except TimeoutError:
        raise programs.ProgramError(f"{command[0]} did not finish in {deadline:g} s") from None


def drop_capabilities(*capabilities: int) -> None:
    """Drops capabilities for this process and its children. Call it before any thread starts."""
    libc = ctypes.CDLL(None, use_errno=True)

    def prctl(option: int, value: int) -> int:
        return int(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))

    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0)
    # The effective, permitted and inheritable sets of capabilities 0 to 31, then of the rest.
    sets = (ctypes.c_uint32 * 6)()
    if prctl(PR_SET_NO_NEW_PRIVS, 1) or libc.capget(header, sets):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    for capability in capabilities:
        # This call needs CAP_SETPCAP. If it fails, no_new_privs still prevents regaining them.
        prctl(PR_CAPBSET_DROP, capability)
        for position in range(3):
            sets[position] &= ~(1 << capability)
    if libc.capset(header, sets):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
