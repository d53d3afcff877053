"""Keeps a fault with the hardware when a GPU is partitioned anew.

An instance's number says nothing about which memory and engines it has, and the next layout uses
the same numbers again. So a fault stays confined to an instance only while that instance is intact.
"""

from dataclasses import replace

from gpunode.health.ledger import ActiveFault, GpuRecord
from gpunode.model import GpuTopology


def displaced_faults(record: GpuRecord, before: GpuTopology) -> list[ActiveFault]:
    """Returns the entries whose instance is no longer the one that it was in `before`."""

    def identity(topology: GpuTopology, instance: int | None) -> object:
        return {each.id: each.traits for each in topology.slices_of(instance)}

    return [
        entry
        for entry in record.entries
        if identity(before, entry.instance) != identity(record.topology, entry.instance)
    ]


def widened(record: GpuRecord, displaced: list[ActiveFault]) -> GpuRecord:
    """Returns the record with these entries applied to the whole GPU."""
    entries: dict[tuple[str, int | None], ActiveFault] = {}
    for old in record.entries:
        entry = replace(old, instance=None) if old in displaced else old
        rival = entries.setdefault(entry.key, entry)
        # Of two faults that have become one, the one that is further from ending stays.
        if _progress(entry) < _progress(rival):
            entries[entry.key] = entry
    return replace(record, entries=tuple(entries.values()))


def _progress(entry: ActiveFault) -> tuple[bool, bool]:
    return entry.proof is not None, entry.awaits_reset
