"""The GPUs whose slices are yet to be created in this boot, once they have joined the fabric."""

from collections.abc import Collection, Iterator

from gpunode.model import Inventory, Problem, Severity, problem_ids
from gpunode.util.files import make_public_directory, write_atomically
from gpunode.util.root import RUNTIME_DIRECTORY, Root
from gpunode.util.text import listed
from gpunode.vendors.nvidia.mig import store as record
from gpunode.vendors.nvidia.nvml.report import Report, awaits_fabric

# One PCI address on each line.
FILE = f"{RUNTIME_DIRECTORY}/mig-deferred"
FIX = (
    "`gpunode doctor` says what to check. Once a GPU has joined, gpunode.service restores its "
    "slices. Without systemd, run `gpunode mig apply`."
)


def load(root: Root) -> set[str]:
    """The PCI addresses of the deferred GPUs for which the stored layout still asks for slices."""
    addresses = (root.read(FILE) or "").split()
    targets = record.load_or_nothing(root) if addresses else {}
    return {address for address in addresses if address in targets and targets[address].devices}


def store(root: Root, addresses: Collection[str]) -> None:
    if addresses:
        make_public_directory(root.path(RUNTIME_DIRECTORY))
        write_atomically(root.path(FILE), "\n".join(sorted(addresses)) + "\n", durable=False)
    else:
        root.path(FILE).unlink(missing_ok=True)


def is_due(addresses: Collection[str], nvml: Report) -> bool:
    """Whether one of these GPUs has joined the fabric by now."""
    return any(
        not awaits_fabric(gpu.telemetry.fabric_state, gpu.telemetry.fabric_status)
        for gpu in nvml.gpus
        if not gpu.failure and gpu.identity and gpu.identity.pci_address in addresses
    )


def problems(addresses: Collection[str], inventory: Inventory) -> Iterator[Problem]:
    if indexes := [str(gpu.index) for gpu in inventory.gpus if gpu.pci_address in addresses]:
        seen = f"the slices of GPU {listed(indexes)} wait for the NVSwitch fabric"
        yield Problem(problem_ids.MIG_DEFERRED, Severity.WARNING, seen, FIX)
