"""Generates the parts of /sys and /proc that the GPUs and their drivers would provide."""

import errno
import hashlib
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from gpunode.host import devices, kmsg
from gpunode.host.boot import BOOT_ID
from gpunode.sim.amd_tree import amd_files, device_nodes, install_gpus
from gpunode.sim.faults import Faults
from gpunode.sim.files import Files, pci_files, populate, slot_files, unblock
from gpunode.sim.profile import SimulatorProfile
from gpunode.util.root import RUNTIME_DIRECTORY, Root
from gpunode.vendors.nvidia.kernel import CAPABILITIES
from gpunode.vendors.nvidia.library import LOADER_CACHE, SONAME
from gpunode.vendors.nvidia.mig import store

STATE_DIRECTORY = f"{RUNTIME_DIRECTORY}/simulation"
LIBRARIES = "/usr/lib/gpunode-simulation"
SIMULATED_PATHS = (
    *("/sys/bus/pci", "/sys/devices/platform", "/proc/devices"),
    *("/sys/module/nvidia", "/proc/driver/nvidia", LOADER_CACHE, LIBRARIES),
    *("/sys/module/amdgpu", "/sys/class/kfd"),
)
# These files are kept outside the tree, so that they survive when it is replaced.
FILES = {
    kmsg.DEVICE: f"{STATE_DIRECTORY}/kmsg",
    BOOT_ID: f"{STATE_DIRECTORY}/boot_id",
    store.FILE: store.FILE.replace(".json", "-simulated.json"),
}
# Linux reserves these major numbers for experiments, so a node can never reach a real GPU.
MAJOR, UVM_MAJOR, CAPABILITY_MAJOR = 120, 121, 122


@dataclass(frozen=True)
class SimulatedRoot(Root):
    """A root that shows the real host, except for the GPU-related parts of /sys and /proc."""

    def path(self, host_path: str) -> Path:
        if host_path.startswith(SIMULATED_PATHS):
            return super().path(f"{STATE_DIRECTORY}/tree{host_path}")
        return super().path(FILES.get(host_path, host_path))

    def read_error(self, host_path: str) -> int | None:
        """Reports a symlink loop as EPERM, since no plain file can deny access to root."""
        error = super().read_error(host_path)
        return errno.EPERM if error == errno.ELOOP else error

    # mknod needs privileges, so under a scratch root a device node is a file that holds its number.

    def make_device(self, host_path: str, number: int) -> None:
        if self.is_real:
            super().make_device(host_path, number)
        else:
            self.path(host_path).write_text(str(number))

    def device_number(self, host_path: str) -> int | None:
        if self.is_real:
            return super().device_number(host_path)
        number = self.read(host_path) or ""
        return int(number) if number.isdecimal() else None


def missing_amd_nodes(root: Root, profile: SimulatorProfile, faults: Faults) -> dict[str, int]:
    """Returns the number of each device node that amdgpu would have created, and the host lacks."""
    gpus = list(install_gpus(profile.amd, len(profile.gpus), faults))
    nodes = device_nodes(gpus if faults.module_loaded else [])
    numbers = {path: os.makedev(*number) for path, number in nodes.items()}
    return {path: number for path, number in numbers.items() if root.device_number(path) != number}


def write_tree(root: Root, profile: SimulatorProfile, faults: Faults) -> None:
    """Replaces the tree atomically, so that a running agent never sees a partial one."""
    state = root.path(STATE_DIRECTORY)
    amd_gpus = list(install_gpus(profile.amd, len(profile.gpus), faults))
    files = _nvidia_files(profile, faults) | amd_files(profile.amd, amd_gpus, faults)
    # The kernel creates AMD's device nodes. NVIDIA's are left to `gpunode prepare`.
    for path, number in missing_amd_nodes(root, profile, faults).items():
        devices.create_node(root, path, number, devices.Access())
    tree = state / f"tree-{hashlib.sha256(repr(files).encode()).hexdigest()[:12]}"
    former = (state / "tree").resolve()
    with tempfile.TemporaryDirectory(dir=state) as scratch:
        if not tree.exists():
            populate(Path(scratch, "tree"), files)
            Path(scratch, "tree").rename(tree)
        Path(scratch, "link").symlink_to(tree.name)
        Path(scratch, "link").replace(state / "tree")
    if former != tree.resolve():
        unblock(former)


def _nvidia_files(profile: SimulatorProfile, faults: Faults) -> Files:
    files: Files = {"proc/devices": "Character devices:\n  1 mem"}
    if profile.amd.gpus and not profile.gpus:
        return files
    present = ((at, gpu) for at, gpu in enumerate(profile.gpus) if at not in faults.removed)
    profile = replace(profile, gpus=tuple(faults.applied_to(gpu, at) for at, gpu in present))
    for gpu in profile.gpus:
        files |= pci_files(gpu.pci)
        files |= slot_files(gpu.pci, gpu.pcie_slot_width) if gpu.pcie_slot_width else {}
    files |= _driver_files(profile) if faults.module_loaded else {}
    return files | _library_files(faults.library_version or profile.driver_version)


def _library_files(version: str | None) -> Files:
    """Returns empty library files, whose names show the driver's version."""
    files: Files = {LOADER_CACHE[1:]: f"{LIBRARIES}/{SONAME}\0"}
    for library in ("libnvidia-ml", "libcuda"):
        name = f"{library}.so.{version or 'unknown'}".replace("/", "_")
        files |= {f"{LIBRARIES[1:]}/{name}": "", f"{LIBRARIES[1:]}/{library}.so.1": Path(name)}
    return files


def _driver_files(profile: SimulatorProfile) -> Files:
    version = profile.driver_version or ""
    files: Files = {
        "proc/devices": f"Character devices:\n  1 mem\n{MAJOR} nvidia\n{UVM_MAJOR} nvidia-uvm\n"
        f"{CAPABILITY_MAJOR} nvidia-caps",
        f"{CAPABILITIES[1:]}/mig/monitor": "DeviceFileMinor: 2",
        "proc/driver/nvidia/version": f"NVRM version: simulated {version}",
        "sys/module/nvidia/version": version,
        "sys/module/nvidia_uvm/version": version,
    }
    for gpu in profile.gpus:
        files[f"sys/bus/pci/devices/{gpu.pci.address}/driver"] = Path("../../drivers/nvidia")
        files[f"proc/driver/nvidia/gpus/{gpu.pci.address}/information"] = (
            f"GPU UUID: \t {gpu.identity.uuid}\nDevice Minor: \t {gpu.identity.minor}"
        )
        for device in gpu.structure.mig_devices:
            # The driver numbers 15 GPU instances for each GPU, each with 8 compute instances.
            minor = 3 + 9 * (15 * (gpu.identity.minor or 0) + device.gpu_instance)
            instance = f"{CAPABILITIES[1:]}/gpu{gpu.identity.minor}/mig/gi{device.gpu_instance}"
            part = device.compute_instance
            files[f"{instance}/access"] = f"DeviceFileMinor: {minor}"
            files[f"{instance}/ci{part}/access"] = f"DeviceFileMinor: {minor + 1 + part}"
    return files
