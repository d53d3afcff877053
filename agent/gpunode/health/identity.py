"""Matches the ledger's records to GPUs, as cards are added, removed and moved between slots.

A slot record has a PCI address and no ID. It holds the events of a card that the driver has not
identified in this boot, and is merged into the card's record once the driver has.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpunode.health.ledger import GpuRecord
from gpunode.model import DriverState, Gpu, GpuTopology, Inventory

MAX_SLOT_RECORDS = 64
MAX_FORMER_GPUS = 32


def match_records(records: Sequence[GpuRecord], inventory: Inventory) -> dict[str, GpuRecord]:
    """Returns the records by key, with an up-to-date one for each GPU in the inventory."""
    by_key = {record.key: record for record in records}
    # A GPU's ID may be its PCI address, in which case the GPU and its slot have the same key.
    slots = {key: by_key.pop(key) for key, record in [*by_key.items()] if record.id is None}
    for device in inventory.pci_devices:
        if device.is_passed_through:  # No poll would ever end this slot's faults.
            slots.pop(device.address, None)
    for gpu in inventory.gpus:
        record = by_key.get(gpu.id)
        if record is None or is_swapped(record, gpu):
            record = _new_record(records, inventory.vendor, gpu)
        if gpu.pci_address and (slot := slots.pop(gpu.pci_address, None)):
            record = merge_slot(record, slot)
        known_product = record.product if gpu.is_product_guessed else None
        by_key[gpu.id] = replace(
            record,
            pci_address=gpu.pci_address or record.pci_address,
            serial=gpu.serial or record.serial,
            product=known_product or gpu.product or record.product,
            index=gpu.index,
            memory_bytes=gpu.memory_bytes or record.memory_bytes,
            numa_node=record.numa_node if gpu.numa_node is None else gpu.numa_node,
            topology=_updated_topology(gpu, record.topology),
            baseline=record.baseline if gpu.pci_address in (None, record.pci_address) else {},
            expected=True,
            identified=True,
        )
    return by_key | slots


def follow_moved_cards(records: Sequence[GpuRecord], inventory: Inventory) -> list[GpuRecord]:
    """Returns the records with the new IDs of cards that have changed slot.

    This applies to a card whose ID is its PCI address. It is recognised by its serial number.
    """
    serials = Counter(gpu.serial for gpu in inventory.gpus)
    by_key = {record.key: record for record in records}
    for gpu in inventory.gpus:
        if not gpu.serial or gpu.id != gpu.pci_address:
            continue
        card = inventory.vendor, gpu.serial
        matches = [record for record in by_key.values() if (record.vendor, record.serial) == card]
        if serials[gpu.serial] == len(matches) == 1 and (old_key := matches[0].key) != gpu.id:
            del by_key[old_key]
            # The card that was in the new slot before is still expected somewhere.
            if (previous := by_key.get(gpu.id)) and previous.id:
                by_key[old_key] = replace(previous, id=old_key, pci_address=old_key)
            moved = replace(matches[0], id=gpu.id, pci_address=gpu.id, baseline={})
            by_key[gpu.id] = merge_slot(moved, previous) if previous and not previous.id else moved
    return list(by_key.values())


def is_swapped(record: GpuRecord, gpu: Gpu) -> bool:
    """Returns whether a GPU whose ID is its PCI address is another card, by its serial number."""
    is_comparable = record.serial and gpu.serial and record.id == gpu.id == gpu.pci_address
    return bool(is_comparable) and record.serial != gpu.serial


def removed_on_purpose(records: Sequence[GpuRecord], inventory: Inventory) -> dict[str, str]:
    """Returns the reason, by key, for each absent GPU that was replaced or passed through.

    Any other absent GPU is missing.
    """
    present_ids = {gpu.id for gpu in inventory.gpus}
    expected = listed_records(records, inventory.vendor)
    absent = [record for record in expected if record.id not in present_ids]
    passed_through = {pci.address for pci in inventory.pci_devices if pci.is_passed_through}
    reasons = {
        record.key: "it was set aside for virtual machines"
        for record in absent
        if record.pci_address in passed_through
    }
    if inventory.driver.state is not DriverState.READY:
        return reasons

    expected_ids = {record.id for record in expected}
    new_gpus = [gpu for gpu in inventory.gpus if gpu.id not in expected_ids]
    # A card that is on the bus and does not answer has failed, even if a new GPU has appeared.
    unresponsive = {pci.address for pci in inventory.pci_devices}
    unresponsive -= {gpu.pci_address for gpu in inventory.gpus}
    removed = [record for record in absent if record.pci_address not in unresponsive]
    # A new GPU in another slot may only have come up late. So it counts as a replacement only if
    # every GPU of the host is new.
    for needs_same_slot in (True, False) if absent == expected else (True,):
        for record in (record for record in removed if record.key not in reasons):
            same_slot = (gpu for gpu in new_gpus if gpu.pci_address == record.pci_address)
            if replacement := next(same_slot if needs_same_slot else iter(new_gpus), None):
                new_gpus.remove(replacement)
                reasons[record.key] = f"{replacement.id} took its place"
    return reasons


def record_for_event(records: dict[str, GpuRecord], vendor: str, target: str) -> GpuRecord | None:
    """Returns the record for an event at this PCI address or ID, which may be a new slot record.

    Returns None if there is no room for another slot record.
    """
    for record in records.values():
        if record.key == target or (record.identified and record.pci_address == target):
            return record
    # The card may have been swapped since the last boot, so the event is recorded for the slot.
    has_room = sum(record.id is None for record in records.values()) < MAX_SLOT_RECORDS
    return GpuRecord(vendor, pci_address=target) if has_room else None


def linked_addresses(address: str, vendor: str, records: Sequence[GpuRecord]) -> list[str]:
    """Returns the addresses of the GPUs that are linked to this one, directly or through peers."""
    peers = {gpu.pci_address: gpu.topology.peers for gpu in listed_records(records, vendor)}
    found = [address]
    for reached in found:
        found += [peer for peer in peers.get(reached, ()) if peer not in found]
    return found[1:]


def listed_records(records: Iterable[GpuRecord], vendor: str) -> list[GpuRecord]:
    """Returns the records of the vendor's GPUs that the snapshot lists."""
    return [record for record in records if record.vendor == vendor and record.is_listed]


def stop_expecting(record: GpuRecord) -> GpuRecord:
    """Returns the record of a GPU that has left. It keeps its faults in case it comes back."""
    faults = tuple(fault for fault in record.faults if not fault.is_unwatched)
    return replace(record, expected=False, identified=False, in_service=False, faults=faults)


def limit_former_gpus(records: Sequence[GpuRecord]) -> tuple[GpuRecord, ...]:
    """Returns the records with at most MAX_FORMER_GPUS former GPUs. Faultless ones go first."""
    former = [record for record in records if not record.expected]
    former.sort(key=lambda record: bool(record.faults))
    forgotten = {record.key for record in former[:-MAX_FORMER_GPUS]}
    return tuple(record for record in records if record.key not in forgotten)


def merge_slot(record: GpuRecord, slot: GpuRecord) -> GpuRecord:
    """Returns the GPU's record with the faults and event counts of a slot record added."""
    faults = {fault.key: fault for fault in (*record.faults, *slot.faults)}
    return replace(
        record,
        faults=tuple(faults.values()),
        event_counts=dict(Counter(record.event_counts) + Counter(slot.event_counts)),
        recent_events=record.recent_events | slot.recent_events,
    )


def _updated_topology(gpu: Gpu, before: GpuTopology) -> GpuTopology:
    """Returns the GPU's topology, with the earlier value of whatever this poll could not read."""
    current = gpu.topology
    if current == GpuTopology() and gpu.fault:
        return before
    if [new.id for new in current.slices] != [old.id for old in before.slices]:
        return current
    partitions = tuple(
        replace(new, profile=old.profile, is_profile_guessed=old.is_profile_guessed)
        if new.is_profile_guessed and new.traits == old.traits
        else new
        for new, old in zip(current.slices, before.slices, strict=True)
    )
    kept = {name: before.traits[name] for name in gpu.unread_traits if name in before.traits}
    return replace(current, slices=partitions, traits=current.traits | kept)


def _new_record(records: Sequence[GpuRecord], vendor: str, gpu: Gpu) -> GpuRecord:
    """Returns a record for a new GPU, with the link baselines of the same product in its slot."""
    baselines = (
        record.baseline
        for record in records
        if record.expected
        and (record.pci_address, record.product) == (gpu.pci_address, gpu.product)
    )
    return GpuRecord(vendor, gpu.id, gpu.pci_address, baseline=next(baselines, {}))
