"""What the host's hardware asks of a driver."""

from collections.abc import Collection
from dataclasses import dataclass

from gpunode.host import pci
from gpunode.model import PciDevice
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.generations import (
    GRACE_BLACKWELL_IDS,
    Flavour,
    generation,
    is_console,
    is_too_old,
)

FIRST_OPEN_BY_DEFAULT = 560
# NVLink 5 switches are not on the PCI bus. They are managed through a marked ConnectX function.
CONNECTX_VENDOR, NETWORK_CLASS, SWITCH_MANAGER_MARK = 0x15B3, "02", "SW_MNG"


@dataclass(frozen=True)
class Needs:
    gpus: tuple[PciDevice, ...]
    fabric_manager: bool = False
    subnet_manager: bool = False
    # In a GB200 or GB300 rack, Fabric Manager runs on the NVLink switch trays and not on the host.
    is_grace_blackwell: bool = False

    @property
    def _served(self) -> list[PciDevice]:
        """The GPUs that the driver must run: all but console cards that it does not run now."""
        return [g for g in self.gpus if g.driver == kernel.MODULE or not is_console(g, self.gpus)]

    def wants_fabric_manager(self, choice: bool | None) -> bool:
        """Returns the operator's choice, or without one, whether the hardware needs it."""
        return self.fabric_manager if choice is None else choice

    def wants_switch_modules(self, choice: bool | None) -> bool:
        """Returns whether Fabric Manager is wanted, and reaches its switches through InfiniBand."""
        return self.subnet_manager and self.wants_fabric_manager(choice)

    def choose_flavour(self, branch: int, installed: Collection[Flavour]) -> Flavour:
        """What the GPUs demand, or else what the host has, or else NVIDIA's default."""
        demanded = {kind: gpu for gpu in self._served if (kind := generation(gpu).only_flavour)}
        if len(demanded) > 1:
            each = (f"{_name(gpu)} needs the {kind.value} one" for kind, gpu in demanded.items())
            raise GpunodeError(f"no kernel module runs all of these GPUs: {', and '.join(each)}")
        # A console card never decides against the other GPUs, but is run where that is possible.
        runnable = (gpu for gpu in self.gpus if not is_too_old(gpu, None, str(branch)))
        preferred = {kind for gpu in runnable if (kind := generation(gpu).only_flavour)}
        for flavours in (demanded, installed, preferred):
            if len(flavours) == 1:
                return next(iter(flavours))
        return Flavour.OPEN if branch >= FIRST_OPEN_BY_DEFAULT else Flavour.PROPRIETARY

    def require_flavour(self, flavour: Flavour) -> None:
        for gpu in self._served:
            if (only := generation(gpu).only_flavour) and only is not flavour:
                raise GpunodeError(
                    f"the {flavour.value} kernel module cannot run {_name(gpu)}: "
                    f"it needs the {only.value} one"
                )

    def require_branch(self, branch: int) -> None:
        for gpu in self._served:
            first, last = generation(gpu).first_branch, generation(gpu).last_branch
            if first and branch < first:
                raise GpunodeError(f"branch {branch} cannot run {_name(gpu)}: use {first} or newer")
            if last and branch > last:
                raise GpunodeError(f"branch {branch} cannot run {_name(gpu)}: use {last} or older")


def read_needs(root: Root) -> Needs:
    found = pci.find_gpus(root, kernel.PCI_VENDOR) or ()
    gpus = tuple(gpu for gpu in found if not gpu.is_passed_through)
    if any(gpu.device_id in GRACE_BLACKWELL_IDS for gpu in gpus):
        return Needs(gpus, is_grace_blackwell=True)
    # Only where it can matter, since reading a network card's product data is slow.
    is_recent = any(generation(gpu).only_flavour is Flavour.OPEN for gpu in gpus)
    has_nvlink5 = is_recent and any(
        SWITCH_MANAGER_MARK in (root.read(f"{pci.DEVICES}/{card.address}/vpd") or "")
        for card in pci.find_devices(root, CONNECTX_VENDOR, NETWORK_CLASS) or ()
    )
    return Needs(gpus, has_nvlink5 or bool(kernel.find_switches(root)), has_nvlink5)


def _name(gpu: PciDevice) -> str:
    return f"the GPU at {gpu.address} ({generation(gpu).name})"
