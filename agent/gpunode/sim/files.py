"""Builds simulated sysfs and procfs files in memory, and writes them to a directory."""

import contextlib
import os
from pathlib import Path

from gpunode.model import PciDevice

# The content for each relative path: text, the target of a symlink, or bytes.
Files = dict[str, str | Path | bytes]
# Marks a file whose read blocks until the tree is replaced.
BLOCKING = b"blocking"


def bridges_above(pci: PciDevice) -> tuple[str, ...]:
    return pci.bridges or (f"{pci.address.rpartition(':')[0]}:1f.7",)


def device_directory(pci: PciDevice) -> str:
    return f"sys/devices/{'/'.join(bridges_above(pci))}/{pci.address}"


def pci_files(pci: PciDevice) -> Files:
    device = device_directory(pci)
    files: Files = {
        f"sys/bus/pci/devices/{pci.address}": Path("../../../..", device),
        f"{device}/vendor": f"{pci.vendor_id:#06x}",
        f"{device}/class": f"{pci.class_code:#08x}",
        f"{device}/numa_node": str(-1 if pci.numa_node is None else pci.numa_node),
        f"{device}/config": "\0" * 255,
    }
    if pci.device_id is not None:
        files[f"{device}/device"] = f"{pci.device_id:#06x}"
    if pci.sriov_capable:
        files[f"{device}/sriov_totalvfs"] = "32"
    return files


def slot_files(pci: PciDevice, width: int) -> Files:
    """Returns the files of the PCIe port that the device is plugged into."""
    port = f"sys/devices/{'/'.join(bridges_above(pci))}"
    return {f"{port}/max_link_width": str(width)}


def populate(directory: Path, files: Files) -> None:
    (directory / "sys/bus/pci/devices").mkdir(parents=True)
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        elif content is BLOCKING:
            os.mkfifo(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())


def unblock(directory: Path) -> None:
    """Releases the readers that are blocked on a BLOCKING file of a replaced tree."""
    for path in directory.glob("sys/bus/pci/devices/*/gpu_metrics"):
        if path.is_fifo():
            with contextlib.suppress(OSError):  # The open fails if no reader is waiting.
                os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
