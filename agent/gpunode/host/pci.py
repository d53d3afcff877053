"""GPUs on the PCI bus, as sysfs shows them before any driver is there."""

import contextlib
import re
from collections.abc import Iterable

from gpunode.model import PciDevice
from gpunode.util.root import Root

DEVICES = "/sys/bus/pci/devices"
# Display controllers, and processing accelerators such as AMD's MI300.
GPU_CLASSES = ("03", "12")
ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
# QEMU's and VMware's emulated ports, whose width says nothing about the physical slot.
EMULATED_PORT_VENDORS = ("0x1b36", "0x15ad")
LINK_WIDTHS = ("1", "2", "4", "8", "12", "16", "32")


def find_gpus(root: Root, vendor_id: int) -> tuple[PciDevice, ...] | None:
    """The vendor's GPUs, without their audio functions or switches. None if there is no sysfs."""
    return find_devices(root, vendor_id, GPU_CLASSES)


def find_devices(
    root: Root, vendor_id: int, class_prefix: str | tuple[str, ...]
) -> tuple[PciDevice, ...] | None:
    """The vendor's devices whose class, in six hexadecimal digits, begins so."""
    addresses = root.names(DEVICES)
    if addresses is None:
        return None
    devices = (_read_device(root, address, vendor_id) for address in addresses)
    return tuple(d for d in devices if d and f"{d.class_code:06x}".startswith(class_prefix))


def slot_width(root: Root, address: str) -> int | None:
    """The most lanes that the port above this device has. None if sysfs does not tell."""
    port = f"{DEVICES}/{address}/.."
    width = root.read(f"{port}/max_link_width") or ""
    is_emulated = root.read(f"{port}/vendor") in EMULATED_PORT_VENDORS
    return int(width) if width in LINK_WIDTHS and not is_emulated else None


def feature_labels(devices: Iterable[PciDevice]) -> dict[str, str]:
    """node-feature-discovery's labels, by class and vendor and by vendor alone."""
    labels = {}
    for device in devices:
        vendor = f"{device.vendor_id:04x}"
        for name in (f"{device.class_code >> 8:04x}_{vendor}", vendor):
            labels[f"feature.node.kubernetes.io/pci-{name}.present"] = "true"
            if device.sriov_capable:
                labels[f"feature.node.kubernetes.io/pci-{name}.sriov.capable"] = "true"
    return labels


def _read_device(root: Root, address: str, vendor_id: int) -> PciDevice | None:
    def number(attribute: str) -> int | None:
        try:
            return int(root.read(f"{DEVICES}/{address}/{attribute}") or "", 0)
        except ValueError:
            return None

    if number("vendor") != vendor_id:
        return None
    class_code = number("class")
    if class_code is None:
        return None
    driver = None
    with contextlib.suppress(OSError):
        driver = root.path(f"{DEVICES}/{address}/driver").readlink().name
    numa_node = number("numa_node")
    return PciDevice(
        address=address,
        vendor_id=vendor_id,
        device_id=number("device"),
        class_code=class_code,
        numa_node=None if numa_node == -1 else numa_node,
        driver=driver,
        sriov_capable=bool(number("sriov_totalvfs")),
        bridges=tuple(re.findall(rf"(?<=/){ADDRESS}(?=/)", root.resolve(f"{DEVICES}/{address}"))),
    )
