"""Finds GPUs and other devices on the PCI bus through sysfs, which needs no driver."""

import contextlib
import re
from collections.abc import Iterable

from gpunode.model import PciDevice
from gpunode.util.root import Root

DEVICES = "/sys/bus/pci/devices"
# The PCI classes of display controllers, and of processing accelerators such as AMD's MI300.
GPU_CLASSES = ("03", "12")
ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
# QEMU's and VMware's emulated ports, whose width says nothing about the physical slot.
EMULATED_PORT_VENDORS = ("0x1b36", "0x15ad")
LINK_WIDTHS = ("1", "2", "4", "8", "12", "16", "32")


def find_gpus(root: Root, vendor_id: int) -> tuple[PciDevice, ...] | None:
    """Returns the vendor's GPUs, without audio functions or switches. None if sysfs is missing."""
    return find_devices(root, vendor_id, GPU_CLASSES)


def find_devices(
    root: Root, vendor_id: int, class_prefix: str | tuple[str, ...]
) -> tuple[PciDevice, ...] | None:
    """Returns the vendor's devices whose six-digit hexadecimal class starts with the prefix."""
    addresses = root.names(DEVICES)
    if addresses is None:
        return None
    found = filter(None, (_read_device(root, address, vendor_id) for address in addresses))
    return tuple(device for device in found if f"{device.class_code:06x}".startswith(class_prefix))


def slot_width(root: Root, address: str) -> int | None:
    """Returns the number of lanes of the port above this device, or None if that is unknown."""
    port = f"{DEVICES}/{address}/.."
    width = root.read(f"{port}/max_link_width") or ""
    is_emulated = root.read(f"{port}/vendor") in EMULATED_PORT_VENDORS
    return int(width) if width in LINK_WIDTHS and not is_emulated else None


def feature_labels(devices: Iterable[PciDevice]) -> dict[str, str]:
    """Returns node-feature-discovery's PCI labels, by class and vendor and by vendor alone."""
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
