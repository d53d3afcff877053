"""Tells apart GPUs that report the same ID, so that each is listed and none is offered."""

from collections.abc import Sequence
from dataclasses import replace

from gpunode.health.ledger import GpuRecord
from gpunode.health.rules import DUPLICATE_ID
from gpunode.model import Gpu, GpuTopology, Inventory, Problem, Severity
from gpunode.util.text import listed


def told_apart(observed: Inventory, records: Sequence[GpuRecord]) -> Inventory:
    """Returns the inventory with a distinct ID for each GPU, and a fault on those that shared one.

    The vendor's libraries pick a GPU by its ID, so a job could end up on either of them.
    """
    by_id: dict[str, dict[object, Gpu]] = {}
    # One card that is listed twice is still one card, and the entry that answers speaks for it.
    for gpu in sorted(observed.gpus, key=lambda gpu: gpu.fault is not None):
        by_id.setdefault(gpu.id, {}).setdefault(gpu.pci_address or gpu.index, gpu)
    if len(by_id) == len(observed.gpus):
        return observed

    homes = {each.id: each.pci_address for each in records}
    # By address: the GPU that was there, and whose ID nobody reports now.
    absent = {
        each.pci_address: each
        for each in records
        if each.vendor == observed.vendor and each.expected and each.pci_address
        if each.id and each.id not in by_id
    }
    gpus: list[Gpu] = []
    for shared_id, cards in by_id.items():
        owner, *others = sorted(
            cards.values(), key=lambda gpu: (gpu.pci_address != homes.get(shared_id), gpu.index)
        )
        own = [owner, *(_renamed(gpu, absent.get(gpu.pci_address or "")) for gpu in others)]
        gpus += (replace(gpu, fault=_problem(shared_id, own)) if others else gpu for gpu in own)
    return replace(observed, gpus=tuple(sorted(gpus, key=lambda gpu: gpu.index)))


def _renamed(gpu: Gpu, known: GpuRecord | None) -> Gpu:
    """Returns the GPU under the ID that its slot had before, which pods may hold, or a new one."""
    if known:
        return replace(gpu, id=known.key, serial=known.serial, topology=GpuTopology())
    suffix = f"-{(gpu.pci_address or str(gpu.index)).replace(':', '-')}"
    slices = tuple(replace(each, id=each.id + suffix) for each in gpu.topology.slices)
    return replace(gpu, id=gpu.id + suffix, topology=replace(gpu.topology, slices=slices))


def _problem(shared_id: str, gpus: Sequence[Gpu]) -> Problem:
    places = listed(
        f"GPU {gpu.index}" + (f" at {gpu.pci_address}" if gpu.pci_address else "") for gpu in gpus
    )
    seen = f"{places} report the same ID, {shared_id}, so a job could get the wrong one"
    fix = "Drain the node and reboot. If it stays, take one card out, or bind it to vfio-pci."
    return Problem(DUPLICATE_ID, Severity.FAULT, seen, fix)
