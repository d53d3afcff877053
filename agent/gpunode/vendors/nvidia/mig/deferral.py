"""The list of deferred GPUs, whose MIG devices must wait until they join the NVSwitch fabric.

A GPU that gets a GPU instance before it has joined stays outside the fabric. The list is kept in
/run, so it applies to this boot only.
"""

from collections.abc import Collection, Iterator

from gpunode.model import Inventory, Problem, Severity, problem_ids
from gpunode.util.files import make_public_directory, write_atomically
from gpunode.util.root import RUNTIME_DIRECTORY, Root
from gpunode.util.text import listed
from gpunode.vendors.nvidia.mig import store
from gpunode.vendors.nvidia.nvml.report import NvmlReport, awaits_fabric

# The file has one PCI address on each line.
FILE = f"{RUNTIME_DIRECTORY}/mig-deferred"
FIX = (
    "`gpunode doctor` says what to check. Once a GPU has joined, gpunode.service restores its "
    "MIG devices. Without systemd, run `gpunode mig apply`."
)


def load(root: Root) -> set[str]:
    """Returns the PCI addresses of the deferred GPUs whose stored layout still has MIG devices."""
    addresses = (root.read(FILE) or "").split()
    targets = store.load_or_empty(root) if addresses else {}
    return {address for address in addresses if address in targets and targets[address].devices}


def save(root: Root, addresses: Collection[str]) -> None:
    if addresses:
        make_public_directory(root.path(RUNTIME_DIRECTORY))
        write_atomically(root.path(FILE), "\n".join(sorted(addresses)) + "\n", durable=False)
    else:
        root.path(FILE).unlink(missing_ok=True)


def is_due(addresses: Collection[str], nvml: NvmlReport) -> bool:
    """Returns whether one of these GPUs has joined the fabric, and so can be partitioned."""
    return any(
        not awaits_fabric(gpu.telemetry.fabric_state, gpu.telemetry.fabric_status)
        for gpu in nvml.gpus
        if not gpu.failure and gpu.identity and gpu.identity.pci_address in addresses
    )


def problems(addresses: Collection[str], inventory: Inventory) -> Iterator[Problem]:
    """Yields one warning that names the deferred GPUs, if there are any."""
    if indexes := [str(gpu.index) for gpu in inventory.gpus if gpu.pci_address in addresses]:
        seen = f"GPU {listed(indexes)} gets no MIG devices until it has joined the NVSwitch fabric"
        yield Problem(problem_ids.MIG_DEFERRED, Severity.WARNING, seen, FIX)
