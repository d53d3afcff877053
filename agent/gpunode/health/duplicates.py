"""Separates GPUs that report the same ID, so that each is listed and none takes pods."""

from collections.abc import Sequence
from dataclasses import replace

from gpunode.health.ledger import GpuRecord
from gpunode.model import Gpu, GpuTopology, Inventory, Problem, Severity, problem_ids
from gpunode.util.text import listed


def with_distinct_ids(inventory: Inventory, records: Sequence[GpuRecord]) -> Inventory:
    """Returns the inventory with a distinct ID for each GPU, and a fault on those that shared one.

    The vendor's libraries select a GPU by its ID, so a job could end up on any of those.
    """
    cards_by_id: dict[str, dict[object, Gpu]] = {}
    # A card that is listed twice is still one GPU. The listing that has no fault is preferred.
    for gpu in sorted(inventory.gpus, key=lambda gpu: gpu.fault is not None):
        cards_by_id.setdefault(gpu.id, {}).setdefault(gpu.pci_address or gpu.index, gpu)
    if len(cards_by_id) == len(inventory.gpus):
        return inventory

    known_addresses = {record.id: record.pci_address for record in records}
    # The records of the expected GPUs whose ID no card reports, by PCI address.
    absent = {
        record.pci_address: record
        for record in records
        if record.vendor == inventory.vendor and record.expected and record.pci_address
        if record.id and record.id not in cards_by_id
    }
    gpus: list[Gpu] = []
    for shared_id, cards in cards_by_id.items():
        owner, *others = sorted(
            cards.values(),
            key=lambda gpu: (gpu.pci_address != known_addresses.get(shared_id), gpu.index),
        )
        group = [owner, *(_renamed(gpu, absent.get(gpu.pci_address or "")) for gpu in others)]
        gpus += (replace(gpu, fault=_problem(shared_id, group)) if others else gpu for gpu in group)
    return replace(inventory, gpus=tuple(sorted(gpus, key=lambda gpu: gpu.index)))


def _renamed(gpu: Gpu, known: GpuRecord | None) -> Gpu:
    """Returns the GPU under its slot's earlier ID, which pods may have been given, or a new ID."""
    if known:
        return replace(gpu, id=known.key, serial=known.serial, topology=GpuTopology())
    suffix = f"-{(gpu.pci_address or str(gpu.index)).replace(':', '-')}"
    partitions = (replace(partition, id=partition.id + suffix) for partition in gpu.topology.slices)
    return replace(
        gpu, id=gpu.id + suffix, topology=replace(gpu.topology, slices=tuple(partitions))
    )


def _problem(shared_id: str, gpus: Sequence[Gpu]) -> Problem:
    names = listed(
        f"GPU {gpu.index}" + (f" at {gpu.pci_address}" if gpu.pci_address else "") for gpu in gpus
    )
    seen = f"{names} report the same ID, {shared_id}, so a job could get the wrong one"
    fix = "Drain the node and reboot. If that does not help, remove a card or bind it to vfio-pci."
    return Problem(problem_ids.GPU_DUPLICATE_ID, Severity.FAULT, seen, fix)
