"""The files of a support bundle that can be collected without calling the GPUs' driver.

Only named files and matching log lines are taken. The rest of the kernel's log and its command line
are left out, since audit records quote the arguments of jobs.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from functools import partial

from gpunode.health.store import LedgerStore
from gpunode.host import kmsg, pci, programs
from gpunode.host.boot import BOOT_ID
from gpunode.util.root import Root
from gpunode.vendors.interface import Vendor

JOURNAL_LINES = "--lines=20000"
UNITS = ("--unit=gpunode.service", "--unit=gpunode-prepare.service")
BOARD = ("sys_vendor", "product_name", "product_serial", "board_name", "bios_version")
HOST_FILES = (
    "/etc/os-release",
    "/proc/version",
    "/proc/uptime",
    "/proc/modules",
    BOOT_ID,
    *(f"/sys/class/dmi/id/{name}" for name in BOARD),
)
PCI_FILES = (
    "vendor",
    "device",
    "subsystem_vendor",
    "subsystem_device",
    "current_link_speed",
    "current_link_width",
    "max_link_speed",
    "max_link_width",
    "aer_dev_correctable",
    "aer_dev_nonfatal",
    "aer_dev_fatal",
)


def of_host(
    root: Root, vendors: Sequence[Vendor], store: LedgerStore, timeout: float
) -> dict[str, Callable[[], str]]:
    """Returns a function for each file, which returns that file's text."""
    # These are the drivers' own lines, and any that a PCI device logs under its address.
    patterns = *(vendor.diagnostics.log_pattern for vendor in vendors), rf"\S+ {pci.ADDRESS}:"
    about_gpus = re.compile("|".join(patterns))

    def journal(*arguments: str) -> str:
        return programs.run(
            root, "journalctl", "--quiet", JOURNAL_LINES, *arguments, timeout=timeout
        ).stdout

    def earlier_boot() -> str:
        if not re.search(r"^\s*-1 ", journal("--list-boots"), re.M):
            return ""
        lines = journal("--dmesg", "--boot=-1", "--output=short-iso").splitlines(keepends=True)
        return "".join(line for line in lines if about_gpus.match(line.partition(" kernel: ")[2]))

    return {
        "host.txt": partial(root.read_all, HOST_FILES),
        "pci.txt": partial(_pci, root, vendors),
        "kernel.log": partial(_kernel_log, root, about_gpus),
        "kernel-earlier-boot.log": earlier_boot,
        "gpunode.log": partial(journal, "--output=short-iso", *UNITS),
        "ledger.json": lambda: json.dumps(json.loads(store.encode(store.peek())), indent=2),
    }


def _pci(root: Root, vendors: Sequence[Vendor]) -> str:
    gpus = [gpu for vendor in vendors for gpu in vendor.source.pci_gpus() or ()]
    addresses = sorted({address for gpu in gpus for address in (gpu.address, *gpu.bridges)})
    return root.read_all(
        f"{pci.DEVICES}/{address}/{name}" for address in addresses for name in PCI_FILES
    )


def _kernel_log(root: Root, about_gpus: re.Pattern[str]) -> str:
    descriptor = os.open(root.path(kmsg.DEVICE), os.O_RDONLY | os.O_NONBLOCK)
    try:
        reader, lines = kmsg.BatchReader(descriptor), []
        while True:
            batch = reader.read()
            wanted = (line for line in batch.messages if about_gpus.match(line.text))
            lines += [f"[{line.seconds_since_boot:12.6f}] {line.text}\n" for line in wanted]
            if batch.is_last:
                return "".join(lines)
    finally:
        os.close(descriptor)
