"""What the host's hardware requires of the driver: its branch, its flavour and Fabric Manager."""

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

# From this branch on, NVIDIA installs the open kernel module by default.
FIRST_OPEN_BY_DEFAULT = 560
# NVLink 5 switches are not on the PCI bus. They are managed through a ConnectX network function,
# which has this marker in its vital product data (VPD).
CONNECTX_VENDOR, NETWORK_CLASS, SWITCH_MANAGER_MARKER = 0x15B3, "02", "SW_MNG"


@dataclass(frozen=True)
class DriverNeeds:
    """The host's NVIDIA GPUs, and the services that its NVSwitches require."""

    gpus: tuple[PciDevice, ...]
    fabric_manager: bool = False
    # Whether the host has NVLink 5 switches, which need the NVLink subnet manager (nvlsm).
    subnet_manager: bool = False
    # In a GB200 or GB300 rack, Fabric Manager runs on the NVLink switch trays and not on the host.
    is_grace_blackwell: bool = False

    @property
    def _required_gpus(self) -> list[PciDevice]:
        """The GPUs that the driver must support: all but console cards that do not use it now."""
        gpus = self.gpus
        return [gpu for gpu in gpus if gpu.driver == kernel.MODULE or not is_console(gpu, gpus)]

    def wants_fabric_manager(self, choice: bool | None) -> bool:
        """Returns the user's choice, or by default whether the hardware needs it."""
        return self.fabric_manager if choice is None else choice

    def wants_switch_modules(self, choice: bool | None) -> bool:
        """Returns whether Fabric Manager is wanted, and reaches its switches through InfiniBand."""
        return self.subnet_manager and self.wants_fabric_manager(choice)

    def choose_flavour(self, branch: int, installed: Collection[Flavour]) -> Flavour:
        """Returns the flavour that the GPUs need, else the installed one, else NVIDIA's default."""
        required = {
            flavour: gpu for gpu in self._required_gpus if (flavour := generation(gpu).only_flavour)
        }
        if len(required) > 1:
            conflict = ", and ".join(
                f"{_describe(gpu)} needs the {flavour.value} one"
                for flavour, gpu in required.items()
            )
            raise GpunodeError(f"no kernel module supports all of these GPUs: {conflict}")
        # A console card never overrides the other GPUs, but it is supported where that is possible.
        supported = (gpu for gpu in self.gpus if not is_too_old(gpu, None, str(branch)))
        preferred = {flavour for gpu in supported if (flavour := generation(gpu).only_flavour)}
        for flavours in (required, installed, preferred):
            if len(flavours) == 1:
                return next(iter(flavours))
        return Flavour.OPEN if branch >= FIRST_OPEN_BY_DEFAULT else Flavour.PROPRIETARY

    def require_flavour(self, flavour: Flavour) -> None:
        """Raises GpunodeError unless this kernel module supports all of the GPUs."""
        for gpu in self._required_gpus:
            if (only := generation(gpu).only_flavour) and only is not flavour:
                raise GpunodeError(
                    f"the {flavour.value} kernel module does not support {_describe(gpu)}: "
                    f"it needs the {only.value} one"
                )

    def require_branch(self, branch: int) -> None:
        """Raises GpunodeError unless this driver branch supports all of the GPUs."""
        for gpu in self._required_gpus:
            first, last = generation(gpu).first_branch, generation(gpu).last_branch
            unsupported = f"driver branch {branch} does not support {_describe(gpu)}"
            if first and branch < first:
                raise GpunodeError(f"{unsupported}: use {first} or newer")
            if last and branch > last:
                raise GpunodeError(f"{unsupported}: use {last} or older")


def read_driver_needs(root: Root) -> DriverNeeds:
    """Reads the needs from the PCI bus. GPUs that are passed through to a VM are ignored."""
    found = pci.find_gpus(root, kernel.PCI_VENDOR) or ()
    gpus = tuple(gpu for gpu in found if not gpu.is_passed_through)
    if any(gpu.device_id in GRACE_BLACKWELL_IDS for gpu in gpus):
        return DriverNeeds(gpus, is_grace_blackwell=True)
    # Reading a network card's VPD is slow, so it is read only beside GPUs that can have NVLink 5.
    is_recent = any(generation(gpu).only_flavour is Flavour.OPEN for gpu in gpus)
    has_nvlink5 = is_recent and any(
        SWITCH_MANAGER_MARKER in (root.read(f"{pci.DEVICES}/{card.address}/vpd") or "")
        for card in pci.find_devices(root, CONNECTX_VENDOR, NETWORK_CLASS) or ()
    )
    return DriverNeeds(gpus, has_nvlink5 or bool(kernel.find_switches(root)), has_nvlink5)


def _describe(gpu: PciDevice) -> str:
    return f"the GPU at {gpu.address} ({generation(gpu).name})"
