"""The host that is checked: where its driver is, and whether using it would change anything."""

import os
import posixpath
import shutil
from dataclasses import dataclass
from pathlib import Path

from gpunode.host import modules, programs
from gpunode.sim.host import SimulatedHost
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.amd.vendor import Amd
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.library import SONAME, find_library
from gpunode.vendors.nvidia.vendor import Nvidia

# GKE and sandboxes mount the driver here, and need not add it to the ld cache.
MOUNTED_LIBRARIES = ("/usr/local/nvidia/lib64", "/usr/local/nvidia/lib")
SMI_PLACES = (
    "nvidia-smi",
    "/usr/lib/nvidia/current/nvidia-smi",
    "/usr/local/nvidia/bin/nvidia-smi",
)


@dataclass(frozen=True)
class Target:
    directory: Path
    is_simulated: bool

    @property
    def nvidia(self) -> Nvidia:
        return SimulatedHost(self.directory).nvidia if self.is_simulated else Nvidia(self.root)

    @property
    def amd(self) -> Amd:
        return SimulatedHost(self.directory).amd if self.is_simulated else Amd(self.root)

    @property
    def root(self) -> Root:
        return SimulatedHost(self.directory).root if self.is_simulated else Root(self.directory)

    def library_directory(self) -> str | None:
        """Returns the directory of NVML's file, wherever it is."""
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
        for place in SMI_PLACES:
            if found := programs.find(self.root, place):
                return self.root.path(found)
        on_path = shutil.which("nvidia-smi") if self.root.is_real else None
        return Path(on_path).absolute() if on_path else None

    def nvml_obstacle(self) -> str | None:
        """Returns why neither NVML nor nvidia-smi may be used here."""
        root = self.root
        has_control_node = root.device_number(kernel.CONTROL_NODE) is not None
        # gVisor has the device nodes, and shows no module at all.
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
        # NVML would delete these in order to replace them.
        if stale := sorted(filter(root.exists, kernel.missing_nodes(root, self._minors()))):
            return f"{listed(stale)} must be replaced first: run `gpunode prepare`"
        if not self.is_simulated and not os.access(
            root.path(kernel.CONTROL_NODE), os.R_OK | os.W_OK
        ):
            return f"this user may not open {kernel.CONTROL_NODE}"
        return None

    def cuda_obstacle(self) -> str | None:
        """Returns why cuInit may not be called here."""
        root = self.root
        if modules.is_loaded(root, kernel.MODULE) and not kernel.is_uvm_loaded(root):
            return f"{kernel.UVM_MODULE} is not loaded, and gpu-check loads no module"
        if root.device_number(kernel.UVM_NODE) is None:
            return f"{kernel.UVM_NODE} is missing, and gpu-check creates no device node"
        return None

    def _minors(self) -> list[int]:
        numbers = (name.removeprefix("nvidia") for name in self.root.names("/dev") or ())
        return [int(number) for number in numbers if number.isdecimal()]
