"""What NVIDIA's kernel modules show in /proc and /sys, and the device nodes that they need."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from gpunode.host import devices, modules, pci
from gpunode.model import PciDevice
from gpunode.util.root import Root
from gpunode.vendors.nvidia.generations import Flavour, with_consoles_marked

PCI_VENDOR = 0x10DE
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
# Without UVM, nvidia-smi works in a container and CUDA does not.
ESSENTIAL_NODES = (CONTROL_NODE, UVM_NODE)
CAPABILITIES = f"{PROC}/capabilities"


@dataclass(frozen=True)
class GpuInformation:
    uuid: str | None
    minor: int | None


def is_loaded(root: Root) -> bool:
    return modules.is_loaded(root, MODULE) or root.exists(f"{PROC}/version")


def is_uvm_loaded(root: Root) -> bool:
    return modules.is_loaded(root, UVM_MODULE) or UVM_MODULE in devices.character_majors(root)


def module_version(root: Root) -> str | None:
    return root.read(f"/sys/module/{MODULE}/version")


def loaded_flavour(root: Root) -> Flavour | None:
    banner = root.read(f"{PROC}/version")
    if not banner:
        return None
    return Flavour.OPEN if "Open Kernel Module" in banner else Flavour.PROPRIETARY


def find_gpus(root: Root) -> tuple[PciDevice, ...] | None:
    """Returns NVIDIA's GPUs on the bus, or None if there is no sysfs."""
    gpus = pci.find_gpus(root, PCI_VENDOR)
    return gpus and with_consoles_marked(gpus, loaded_flavour(root), module_version(root))


def find_host_gpus(root: Root) -> tuple[PciDevice, ...]:
    """The GPUs that are this host's to drive."""
    return tuple(gpu for gpu in find_gpus(root) or () if gpu.is_expected)


def wanted_modules(root: Root, peer_memory: bool) -> list[str]:
    if not find_host_gpus(root):
        return []
    return [MODULE, UVM_MODULE, PEER_MEMORY_MODULE] if peer_memory else [MODULE, UVM_MODULE]


def find_switches(root: Root) -> tuple[PciDevice, ...]:
    """The NVSwitches that are this host's to manage."""
    switches = pci.find_devices(root, PCI_VENDOR, SWITCH_CLASS) or ()
    return tuple(switch for switch in switches if not switch.is_passed_through)


def gpu_node(minor: int) -> str:
    return f"/dev/nvidia{minor}"


def capability_node(minor: int) -> str:
    return f"/dev/nvidia-caps/nvidia-cap{minor}"


def mig_capabilities(root: Root) -> dict[tuple[int, int, int | None], int]:
    """By a GPU's minor number, GPU instance and compute instance: the minor that grants access."""

    def numbered(directory: str, prefix: str) -> list[int]:
        numbers = (name.removeprefix(prefix) for name in root.names(directory) or ())
        return [int(number) for number in numbers if number.isdecimal()]

    found: dict[tuple[int, int, int | None], int | None] = {}
    for gpu in numbered(CAPABILITIES, "gpu"):
        for instance in numbered(f"{CAPABILITIES}/gpu{gpu}/mig", "gi"):
            directory = f"{CAPABILITIES}/gpu{gpu}/mig/gi{instance}"
            found[gpu, instance, None] = _capability_minor(root, f"{directory}/access")
            for part in numbered(directory, "ci"):
                found[gpu, instance, part] = _capability_minor(root, f"{directory}/ci{part}/access")
    return {key: minor for key, minor in found.items() if minor is not None}


def gpu_information(root: Root, address: str) -> GpuInformation:
    """Takes the driver's locks, so it can hang: never call it in the agent's own process."""
    fields = _fields(root, f"{PROC}/gpus/{address}/information")
    uuid, minor = fields.get("GPU UUID", ""), fields.get("Device Minor", "")
    # Until a GPU is initialised, its UUID is shown as question marks.
    is_known = uuid.startswith("GPU-") and "?" not in uuid
    return GpuInformation(uuid if is_known else None, int(minor) if minor.isdecimal() else None)


def existing_nodes(root: Root) -> dict[str, int]:
    """Every NVIDIA node in /dev with its number, those of switches and MIG included."""
    paths = [f"/dev/{name}" for name in root.names("/dev") or [] if name.startswith("nvidia")]
    paths += [f"{path}/{entry}" for path in paths for entry in root.names(path) or []]
    return {path: number for path in paths if (number := root.device_number(path)) is not None}


def wanted_nodes(root: Root, minors: Iterable[int]) -> dict[str, int | None]:
    """Each node that the loaded driver should have, with its number where the kernel tells it."""
    majors = devices.character_majors(root)
    # Drivers before 550 register one "frontend" for all of their nodes.
    major = majors.get("nvidia", majors.get("nvidia-frontend"))
    uvm_major = majors.get("nvidia-uvm")
    nodes = {CONTROL_NODE: (major, 255), UVM_NODE: (uvm_major, 0), UVM_TOOLS_NODE: (uvm_major, 1)}
    if modules.is_loaded(root, "nvidia-modeset"):
        nodes[MODESET_NODE] = (major, 254)
    nodes |= {gpu_node(minor): (major, minor) for minor in minors}
    if granting := list(mig_capabilities(root).values()):
        # Without the monitor's node, NVML does not tell the confined agent an instance's kind.
        granting += filter(None, [_capability_minor(root, f"{CAPABILITIES}/mig/monitor")])
        nodes |= {capability_node(minor): (majors.get("nvidia-caps"), minor) for minor in granting}
    return {
        path: None if node_major is None else os.makedev(node_major, minor)
        for path, (node_major, minor) in nodes.items()
    }


def missing_nodes(root: Root, minors: Iterable[int]) -> frozenset[str]:
    """Nodes that are absent or stale. With no module in sight there is nothing to go by."""
    wanted = wanted_nodes(root, minors) if is_loaded(root) else {}
    return frozenset(
        path for path, number in wanted.items() if not devices.is_in_place(root, path, number)
    )


def is_prepared(root: Root, minors: Iterable[int]) -> bool:
    """Whether a loaded driver has all of its nodes, and each node its link."""
    if not is_loaded(root):
        return True
    is_linked = all(devices.has_link(root, number) for number in existing_nodes(root).values())
    return is_linked and not missing_nodes(root, minors)


def node_access(root: Root) -> devices.Access | None:
    """The owner and mode that the module's options ask for. None if the site makes the nodes."""
    fields = _fields(root, f"{PROC}/params")
    options = {name: int(value) for name, value in fields.items() if value.isdecimal()}
    if options.get("ModifyDeviceFiles") == 0:
        return None
    return devices.Access(
        mode=options.get("DeviceFileMode", 0o666),
        uid=options.get("DeviceFileUID", 0),
        gid=options.get("DeviceFileGID", 0),
    )


def _capability_minor(root: Root, path: str) -> int | None:
    minor = _fields(root, path).get("DeviceFileMinor", "")
    return int(minor) if minor.isdecimal() else None


def _fields(root: Root, path: str) -> dict[str, str]:
    rows = (line.partition(":") for line in (root.read(path) or "").splitlines())
    return {name.strip(): value.strip() for name, _, value in rows}
