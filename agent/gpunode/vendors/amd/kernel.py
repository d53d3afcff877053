"""Reads the state of the amdgpu module, and finds the AMD GPUs on the PCI bus."""

from gpunode.host import modules, pci
from gpunode.model import PciDevice
from gpunode.util.root import Root
from gpunode.vendors.amd.models import is_discrete

PCI_VENDOR = 0x1002
MODULE = "amdgpu"
KFD_NODE = "/dev/kfd"
DRI = "/dev/dri"


def find_gpus(root: Root) -> tuple[PciDevice, ...] | None:
    """Returns the AMD GPUs on the PCI bus, or None if there is no sysfs.

    It leaves out cards that radeon is bound to, and an old display card or APU that amdgpu is not
    bound to.
    """
    found = pci.find_gpus(root, PCI_VENDOR)
    return found and tuple(filter(_is_supported, found))


def find_host_gpus(root: Root) -> list[PciDevice]:
    """Returns the GPUs that are not passed through to virtual machines."""
    return [gpu for gpu in find_gpus(root) or () if not gpu.is_passed_through]


def is_loaded(root: Root) -> bool:
    """Returns whether amdgpu is loaded and has finished binding to the GPUs, one by one."""
    is_coming = root.read(f"/sys/module/{MODULE}/initstate") == "coming"
    return modules.is_loaded(root, MODULE) and not is_coming


def module_version(root: Root) -> str | None:
    """Returns the module's version, which only AMD's own build has."""
    return root.read(f"/sys/module/{MODULE}/version")


def existing_nodes(root: Root) -> dict[str, int]:
    """Returns the device number of /dev/kfd and of each node in /dev/dri, by path."""
    paths = [KFD_NODE, *(f"{DRI}/{name}" for name in root.names(DRI) or ())]
    return {path: number for path in paths if (number := root.device_number(path)) is not None}


def _is_supported(gpu: PciDevice) -> bool:
    is_free = gpu.driver is None or gpu.is_passed_through
    return gpu.driver == MODULE or (is_free and is_discrete(gpu))
