"""The parts of /sys and /proc that GPUs and their driver would put there."""

import errno
import hashlib
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from gpunode.host import devices, kmsg
from gpunode.host.boot import BOOT_ID
from gpunode.sim.amd.tree import amd_files, device_nodes, place
from gpunode.sim.faults import Faults
from gpunode.sim.files import Files, pci_files, populate, slot_files, unblock
from gpunode.sim.profile import Profile
from gpunode.util.root import RUNTIME_DIRECTORY, Root
from gpunode.vendors.nvidia.kernel import CAPABILITIES
from gpunode.vendors.nvidia.library import LOADER_CACHE, SONAME
from gpunode.vendors.nvidia.mig import store

STATE_DIRECTORY = f"{RUNTIME_DIRECTORY}/simulation"
LIBRARIES = "/usr/lib/gpunode-simulation"
GRAFTS = (
    "/sys/bus/pci",
    "/sys/module/nvidia",
    "/sys/module/amdgpu",
    "/sys/class/kfd",
    "/sys/devices/platform",
    "/proc/driver/nvidia",
    "/proc/devices",
    LOADER_CACHE,
    LIBRARIES,
)
# These outlast a change of the tree.
FILES = {
    kmsg.DEVICE: f"{STATE_DIRECTORY}/kmsg",
    BOOT_ID: f"{STATE_DIRECTORY}/boot_id",
    store.FILE: store.FILE.replace(".json", "-simulated.json"),
}
# From the range that Linux keeps for experiments, so that a node can never lead to a real GPU.
MAJOR, UVM_MAJOR, CAPABILITY_MAJOR = 120, 121, 122


@dataclass(frozen=True)
class SimulatedRoot(Root):
    """The host as it is, but for the GPUs' share of /sys and /proc."""

    def path(self, host_path: str) -> Path:
        if host_path.startswith(GRAFTS):
            return super().path(f"{STATE_DIRECTORY}/tree{host_path}")
        return super().path(FILES.get(host_path, host_path))

    def read_error(self, host_path: str) -> int | None:
        """No plain file refuses root, so a link to itself stands in."""
        error = super().read_error(host_path)
        return errno.EPERM if error == errno.ELOOP else error

    # mknod needs privileges. Under a scratch root, a file that holds the number stands in.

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


def write_tree(root: Root, profile: Profile, faults: Faults) -> None:
    """Switch to the new tree in one step, so that a running agent never sees half of one."""
    state = root.path(STATE_DIRECTORY)
    amd_gpus = list(place(profile.amd, len(profile.gpus), faults))
    files = _nvidia_files(profile, faults) | amd_files(profile.amd, amd_gpus, faults)
    # These are the kernel's work, unlike NVIDIA's.
    for path, number in device_nodes(amd_gpus if faults.module_loaded else []).items():
        if root.device_number(path) != os.makedev(*number):
            devices.create_node(root, path, os.makedev(*number), devices.Access())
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


def _nvidia_files(profile: Profile, faults: Faults) -> Files:
    files: Files = {"proc/devices": "Character devices:\n  1 mem"}
    if profile.amd.gpus and not profile.gpus:
        return files
    fitted = (each for each in enumerate(profile.gpus) if each[0] not in faults.removed)
    profile = replace(profile, gpus=tuple(faults.applied_to(gpu, at) for at, gpu in fitted))
    for gpu in profile.gpus:
        files |= pci_files(gpu.pci)
        files |= slot_files(gpu.pci, gpu.pcie_slot_width) if gpu.pcie_slot_width else {}
    files |= _driver_files(profile) if faults.module_loaded else {}
    return files | _library_files(faults.library_version or profile.driver_version)


def _library_files(version: str | None) -> Files:
    """Only their names, which tell the version."""
    files: Files = {LOADER_CACHE[1:]: f"{LIBRARIES}/{SONAME}\0"}
    for library in ("libnvidia-ml", "libcuda"):
        name = f"{library}.so.{version or 'unknown'}".replace("/", "_")
        files |= {f"{LIBRARIES[1:]}/{name}": "", f"{LIBRARIES[1:]}/{library}.so.1": Path(name)}
    return files


def _driver_files(profile: Profile) -> Files:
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
            # The driver's numbering: 15 GPU instances to a GPU, each with 8 compute instances.
            minor = 3 + 9 * (15 * (gpu.identity.minor or 0) + device.gpu_instance)
            instance = f"{CAPABILITIES[1:]}/gpu{gpu.identity.minor}/mig/gi{device.gpu_instance}"
            part = device.compute_instance
            files[f"{instance}/access"] = f"DeviceFileMinor: {minor}"
            files[f"{instance}/ci{part}/access"] = f"DeviceFileMinor: {minor + 1 + part}"
    return files
