"""Reads what NVIDIA's kernel modules show in /proc and /sys, and lists their device nodes."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from gpunode.host import devices, modules, pci
from gpunode.model import PciDevice
from gpunode.util.root import Root
from gpunode.vendors.nvidia.generations import Flavour, with_consoles_marked

PCI_VENDOR = 0x10DE
# The PCI class of an NVSwitch.
SWITCH_CLASS = "0680"
MODULE = "nvidia"
UVM_MODULE = "nvidia-uvm"
PEER_MEMORY_MODULE = "nvidia-peermem"
PROC = "/proc/driver/nvidia"

CONTROL_NODE = "/dev/nvidiactl"
UVM_NODE = "/dev/nvidia-uvm"
UVM_TOOLS_NODE = "/dev/nvidia-uvm-tools"
MODESET_NODE = "/dev/nvidia-modeset"
SHARED_NODES = (CONTROL_NODE, UVM_NODE, UVM_TOOLS_NODE, MODESET_NODE)
# Without the UVM node, nvidia-smi works in a container but CUDA does not.
ESSENTIAL_NODES = (CONTROL_NODE, UVM_NODE)
CAPABILITIES = f"{PROC}/capabilities"


@dataclass(frozen=True)
class GpuInformation:
    """A GPU's UUID and minor number, from its `information` file in /proc."""

    uuid: str | None
    minor: int | None


def is_loaded(root: Root) -> bool:
    """Returns whether the nvidia module is loaded."""
    return modules.is_loaded(root, MODULE) or root.exists(f"{PROC}/version")


def is_uvm_loaded(root: Root) -> bool:
    return modules.is_loaded(root, UVM_MODULE) or UVM_MODULE in devices.character_majors(root)


def module_version(root: Root) -> str | None:
    return root.read(f"/sys/module/{MODULE}/version")


def loaded_flavour(root: Root) -> Flavour | None:
    """Returns whether the loaded module is the open or the proprietary one, if there is one."""
    banner = root.read(f"{PROC}/version")
    if not banner:
        return None
    return Flavour.OPEN if "Open Kernel Module" in banner else Flavour.PROPRIETARY


def find_gpus(root: Root) -> tuple[PciDevice, ...] | None:
    """Returns NVIDIA's GPUs on the bus, or None if there is no sysfs."""
    gpus = pci.find_gpus(root, PCI_VENDOR)
    return gpus and with_consoles_marked(gpus, loaded_flavour(root), module_version(root))


def find_host_gpus(root: Root) -> tuple[PciDevice, ...]:
    """Returns the GPUs that the driver should use: not ignored, and not passed through to a VM."""
    return tuple(gpu for gpu in find_gpus(root) or () if gpu.is_expected)


def wanted_modules(root: Root, peer_memory: bool) -> list[str]:
    """Returns the kernel modules that this host should load at boot."""
    if not find_host_gpus(root):
        return []
    return [MODULE, UVM_MODULE, PEER_MEMORY_MODULE] if peer_memory else [MODULE, UVM_MODULE]


def find_switches(root: Root) -> tuple[PciDevice, ...]:
    """Returns the NVSwitches that are not passed through to a virtual machine."""
    switches = pci.find_devices(root, PCI_VENDOR, SWITCH_CLASS) or ()
    return tuple(switch for switch in switches if not switch.is_passed_through)


def gpu_node(minor: int) -> str:
    return f"/dev/nvidia{minor}"


def capability_node(minor: int) -> str:
    return f"/dev/nvidia-caps/nvidia-cap{minor}"


def mig_capabilities(root: Root) -> dict[tuple[int, int, int | None], int]:
    """Returns the minor number of the capability node that gives access to each MIG instance.

    A key is a GPU's minor number, a GPU instance ID, and a compute instance ID. The last is None
    for the GPU instance itself.
    """

    def numbered(directory: str, prefix: str) -> list[int]:
        numbers = (name.removeprefix(prefix) for name in root.names(directory) or ())
        return [int(number) for number in numbers if number.isdecimal()]

    found: dict[tuple[int, int, int | None], int | None] = {}
    for gpu in numbered(CAPABILITIES, "gpu"):
        for instance in numbered(f"{CAPABILITIES}/gpu{gpu}/mig", "gi"):
            directory = f"{CAPABILITIES}/gpu{gpu}/mig/gi{instance}"
            found[gpu, instance, None] = _capability_minor(root, f"{directory}/access")
            for compute in numbered(directory, "ci"):
                found[gpu, instance, compute] = _capability_minor(
                    root, f"{directory}/ci{compute}/access"
                )
    return {key: minor for key, minor in found.items() if minor is not None}


def gpu_information(root: Root, address: str) -> GpuInformation:
    """Reads a GPU's `information` file.

    That takes the driver's locks and can hang, so never call this in the agent's own process.
    """
    fields = _read_fields(root, f"{PROC}/gpus/{address}/information")
    uuid, minor = fields.get("GPU UUID", ""), fields.get("Device Minor", "")
    # Until a GPU is initialised, its UUID is shown as question marks.
    is_known = uuid.startswith("GPU-") and "?" not in uuid
    return GpuInformation(uuid if is_known else None, int(minor) if minor.isdecimal() else None)


def existing_nodes(root: Root) -> dict[str, int]:
    """Returns the device number of every NVIDIA node in /dev, including NVSwitch and MIG nodes."""
    paths = [f"/dev/{name}" for name in root.names("/dev") or [] if name.startswith("nvidia")]
    paths += [f"{path}/{entry}" for path in paths for entry in root.names(path) or []]
    return {path: number for path in paths if (number := root.device_number(path)) is not None}


def wanted_nodes(root: Root, minors: Iterable[int]) -> dict[str, int | None]:
    """Returns the nodes that the loaded driver needs, each with its device number if known."""
    majors = devices.character_majors(root)
    # Drivers before 550 register one "frontend" for all of their nodes.
    major = majors.get("nvidia", majors.get("nvidia-frontend"))
    uvm_major = majors.get("nvidia-uvm")
    nodes = {CONTROL_NODE: (major, 255), UVM_NODE: (uvm_major, 0), UVM_TOOLS_NODE: (uvm_major, 1)}
    if modules.is_loaded(root, "nvidia-modeset"):
        nodes[MODESET_NODE] = (major, 254)
    nodes |= {gpu_node(minor): (major, minor) for minor in minors}
    if capability_minors := list(mig_capabilities(root).values()):
        # Without the `monitor` capability's node, NVML does not tell the confined agent a GPU
        # instance's profile.
        capability_minors += filter(None, [_capability_minor(root, f"{CAPABILITIES}/mig/monitor")])
        nodes |= {
            capability_node(minor): (majors.get("nvidia-caps"), minor)
            for minor in capability_minors
        }
    return {
        path: None if node_major is None else os.makedev(node_major, minor)
        for path, (node_major, minor) in nodes.items()
    }


def missing_nodes(root: Root, minors: Iterable[int]) -> frozenset[str]:
    """Returns the nodes that are absent or have a stale device number.

    Without a loaded module, the right nodes cannot be known, so none counts as missing.
    """
    wanted = wanted_nodes(root, minors) if is_loaded(root) else {}
    return frozenset(
        path for path, number in wanted.items() if not devices.is_in_place(root, path, number)
    )


def is_prepared(root: Root, minors: Iterable[int]) -> bool:
    """Returns whether a loaded driver has all its nodes, each with its symlink in /dev/char."""
    if not is_loaded(root):
        return True
    is_linked = all(devices.has_symlink(root, number) for number in existing_nodes(root).values())
    return is_linked and not missing_nodes(root, minors)


def node_access(root: Root) -> devices.Access | None:
    """Returns the owner and mode that the module's options set for device nodes.

    Returns None if the options say that the administrator creates the nodes.
    """
    fields = _read_fields(root, f"{PROC}/params")
    options = {name: int(value) for name, value in fields.items() if value.isdecimal()}
    if options.get("ModifyDeviceFiles") == 0:
        return None
    return devices.Access(
        mode=options.get("DeviceFileMode", 0o666),
        uid=options.get("DeviceFileUID", 0),
        gid=options.get("DeviceFileGID", 0),
    )


def _capability_minor(root: Root, path: str) -> int | None:
    minor = _read_fields(root, path).get("DeviceFileMinor", "")
    return int(minor) if minor.isdecimal() else None


def _read_fields(root: Root, path: str) -> dict[str, str]:
    """Parses a file of `name: value` lines."""
    rows = (line.partition(":") for line in (root.read(path) or "").splitlines())
    return {name.strip(): value.strip() for name, _, value in rows}
