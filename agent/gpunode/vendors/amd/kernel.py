"""What the amdgpu module shows in /sys, and which devices are ours to serve."""

from collections.abc import Iterator

from gpunode.host import devices, modules, pci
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


def wanted_modules(root: Root) -> list[str]:
    # A card that another driver holds is passed through, or is the console of an old board.
    gpus = pci.find_gpus(root, PCI_VENDOR) or ()
    return [MODULE] if any(gpu.driver in (None, MODULE) for gpu in gpus) else []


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


def prepare(root: Root, dry_run: bool) -> Iterator[str]:
    """The kernel makes the device nodes, and as a rule udev their links."""
    if not find_host_gpus(root):
        return
    if not is_loaded(root):
        if not dry_run:
            modules.load(root, MODULE)
        yield f"load the module {MODULE}"
    for path, number in existing_nodes(root).items():
        if not devices.has_link(root, number):
            if not dry_run:
                devices.create_link(root, path, number)
            yield f"link {devices.link_path(number)} to {path}"


def _is_ours(gpu: PciDevice) -> bool:
    is_free = gpu.driver is None or gpu.is_passed_through
    return gpu.driver == MODULE or (is_free and is_discrete(gpu))
