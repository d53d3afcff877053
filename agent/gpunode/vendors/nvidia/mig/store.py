"""Stores the MIG layout that was last applied, so that each boot can restore it.

GPUs are identified by PCI address, so that a replacement card gets the layout of its slot.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpunode.model import Inventory, Problem, Severity, problem_ids
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.state_file import StateFile
from gpunode.vendors.nvidia.mig.state import GpuLayout

FILE = "/var/lib/gpunode/mig.json"


@dataclass(frozen=True)
class StoredLayout:
    """The content of mig.json: each GPU's target, by PCI address."""

    gpus: dict[str, GpuLayout]


def load(root: Root) -> dict[str, GpuLayout]:
    """Returns each GPU's stored target. Raises GpunodeError if the file is damaged."""
    stored = StateFile(root.path(FILE), StoredLayout).load()
    return stored.gpus if stored else {}


def load_or_empty(root: Root) -> dict[str, GpuLayout]:
    """Returns each GPU's stored target, or no targets if the file is damaged."""
    with contextlib.suppress(GpunodeError):
        return load(root)
    return {}


def save(root: Root, targets: Mapping[str, GpuLayout]) -> None:
    """Replaces the stored layout. With no targets, the file is deleted."""
    file = StateFile(root.path(FILE), StoredLayout)
    if targets:
        file.save(StoredLayout(dict(targets)))
    else:
        file.delete()


def problems(root: Root, inventory: Inventory) -> Iterator[Problem]:
    """Yields a warning for each GPU that differs from the stored layout, or for a damaged file."""
    fix = (
        "Run `gpunode mig apply` to finish or restore the stored layout, or `gpunode mig keep` to "
        "store the current one instead."
    )
    try:
        targets = load(root)
    except GpunodeError as error:
        yield Problem(problem_ids.MIG_DIFFERS, Severity.WARNING, str(error), fix)
        return
    for gpu in inventory.gpus:
        counts = Counter(partition.profile for partition in gpu.topology.slices)
        current = GpuLayout(gpu.topology.is_partitioned, counts)
        target = targets.get(gpu.pci_address or "")
        if target and not gpu.fault and str(current) != str(target):
            seen = f"GPU {gpu.index} has {current}, but its stored layout has {target}"
            yield Problem(problem_ids.MIG_DIFFERS, Severity.WARNING, seen, fix)
