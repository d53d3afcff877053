"""What the amdgpu module shows in /sys, and which devices are ours to serve."""

from gpunode.host import modules, pci
from gpunode.model import PciDevice
from gpunode.util.root import Root
from gpunode.vendors.amd.models import is_discrete

PCI_VENDOR = 0x1002
MODULE = "amdgpu"
KFD_NODE = "/dev/kfd"
DRI = "/dev/dri"


def find_gpus(root: Root) -> tuple[PciDevice, ...] | None:
    """Not those that radeon holds, nor a console or an APU that amdgpu has been kept from."""
    found = pci.find_gpus(root, PCI_VENDOR)
    return found and tuple(filter(_is_ours, found))


def find_host_gpus(root: Root) -> list[PciDevice]:
    return [gpu for gpu in find_gpus(root) or () if not gpu.is_passed_through]


def is_loaded(root: Root) -> bool:
    """Not while it is still taking up the GPUs, one after the other."""
    is_coming = root.read(f"/sys/module/{MODULE}/initstate") == "coming"
    return modules.is_loaded(root, MODULE) and not is_coming


def module_version(root: Root) -> str | None:
    """Only AMD's own build has one."""
    return root.read(f"/sys/module/{MODULE}/version")


def existing_nodes(root: Root) -> dict[str, int]:
    paths = [KFD_NODE, *(f"{DRI}/{name}" for name in root.names(DRI) or ())]
    return {path: number for path in paths if (number := root.device_number(path)) is not None}


def _is_ours(gpu: PciDevice) -> bool:
    is_free = gpu.driver is None or gpu.is_passed_through
    return gpu.driver == MODULE or (is_free and is_discrete(gpu))
