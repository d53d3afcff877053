"""AMD's kernel module."""

from gpunode.base.root import Root
from gpunode.hardware import pci

PCI_VENDOR = 0x1002
MODULE = "amdgpu"


def wanted_modules(root: Root) -> list[str]:
    # A card that another driver holds is passed through, or is the console of an old board.
    gpus = pci.find_gpus(root, PCI_VENDOR) or ()
    return [MODULE] if any(gpu.driver in (None, MODULE) for gpu in gpus) else []
