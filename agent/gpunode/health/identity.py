"""Which record belongs to which GPU, as cards come, go and change slots."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpunode.health.ledger import GpuRecord
from gpunode.model import DriverState, Gpu, GpuTopology, Inventory

MAX_SLOTS = 64
MAX_FORMER_GPUS = 32


def match_records(records: Sequence[GpuRecord], observed: Inventory) -> dict[str, GpuRecord]:
    """The records by key, with one for each GPU that the driver has named."""
    seated = {record.key: record for record in records}
    # An ID may be a PCI address, and so the key of a GPU as well as of a slot.
    slots = {key: seated.pop(key) for key, record in [*seated.items()] if record.id is None}
    for device in observed.pci_devices:
        if device.is_passed_through:  # No poll will ever clear this slot's faults.
            slots.pop(device.address, None)
    for gpu in observed.gpus:
        record = seated.get(gpu.id)
        if record is None or is_swapped(record, gpu):
            record = _new_record(records, observed.vendor, gpu)
        if gpu.pci_address and (nameless := slots.pop(gpu.pci_address, None)):
            record = merged(record, nameless)
        seated[gpu.id] = replace(
            record,
            pci_address=gpu.pci_address or record.pci_address,
            serial=gpu.serial or record.serial,
            product=(record.product if gpu.is_product_guessed else None)
            or gpu.product
            or record.product,
            index=gpu.index,
            memory_bytes=gpu.memory_bytes or record.memory_bytes,
            numa_node=record.numa_node if gpu.numa_node is None else gpu.numa_node,
            topology=_makeup(gpu, record.topology),
            baseline=record.baseline if gpu.pci_address in (None, record.pci_address) else {},
            expected=True,
            identified=True,
        )
    return seated | slots


def followed(records: Sequence[GpuRecord], observed: Inventory) -> list[GpuRecord]:
    """A card that goes by its slot's address takes its record along, by its serial number."""
    serials = Counter(gpu.serial for gpu in observed.gpus)
    by_key = {record.key: record for record in records}
    for gpu in (each for each in observed.gpus if each.serial and each.id == each.pci_address):
        own = [r for r in by_key.values() if (r.vendor, r.serial) == (observed.vendor, gpu.serial)]
        if serials[gpu.serial] == len(own) == 1 and (left := own[0].key) != gpu.id:
            del by_key[left]
            # Whichever card was in its new slot is still expected somewhere.
            if (other := by_key.get(gpu.id)) and other.id:
                by_key[left] = replace(other, id=left, pci_address=left)
            moved = replace(own[0], id=gpu.id, pci_address=gpu.id, baseline={})
            by_key[gpu.id] = merged(moved, other) if other and not other.id else moved
    return list(by_key.values())


def is_swapped(record: GpuRecord, gpu: Gpu) -> bool:
    """Where a GPU goes by its slot's address, only the serial number tells it from the last."""
    is_known = record.serial and gpu.serial and record.id == gpu.id == gpu.pci_address
    return bool(is_known) and record.serial != gpu.serial


def departures(records: Sequence[GpuRecord], observed: Inventory) -> dict[str, str]:
    """The GPUs that are gone for a good reason, with that reason. Any other is missing."""
    listed = {gpu.id for gpu in observed.gpus}
    expected = [each for each in records if each.vendor == observed.vendor and is_listed(each)]
    absent = [record for record in expected if record.id not in listed]
    set_aside = {each.address for each in observed.pci_devices if each.is_passed_through}
    reasons = {
        record.key: "it was set aside for virtual machines"
        for record in absent
        if record.pci_address in set_aside
    }
    if observed.driver.state is not DriverState.READY:
        return reasons

    newcomers = [gpu for gpu in observed.gpus if all(gpu.id != each.id for each in expected)]
    # A card that sits on the bus and does not answer has failed, whoever else has arrived.
    silent = {each.address for each in observed.pci_devices}
    silent -= {gpu.pci_address for gpu in observed.gpus}
    vacant = [each for each in absent if each.pci_address not in silent]
    # Another slot's newcomer may be a GPU that has come up late, unless the whole host is new.
    for is_same_slot in (True, False) if absent == expected else (True,):
        for record in (each for each in vacant if each.key not in reasons):
            heirs = (
                g for g in newcomers if not is_same_slot or g.pci_address == record.pci_address
            )
            if heir := next(heirs, None):
                newcomers.remove(heir)
                reasons[record.key] = f"{heir.id} took its place"
    return reasons


def at(records: dict[str, GpuRecord], vendor: str, place: str) -> GpuRecord | None:
    """Whom an event at this address or ID befell. None if there is no room for another slot."""
    for record in records.values():
        if record.key == place or (record.identified and record.pci_address == place):
            return record
    # Last boot's GPU may have been swapped since, so the slot itself takes the blame for now.
    has_room = sum(record.id is None for record in records.values()) < MAX_SLOTS
    return GpuRecord(vendor, pci_address=place) if has_room else None


def linked_to(address: str, vendor: str, records: Sequence[GpuRecord]) -> list[str]:
    """Returns the addresses of the other GPUs that links lead to, directly or through a peer."""
    peers = {
        r.pci_address: r.topology.peers for r in records if r.vendor == vendor and is_listed(r)
    }
    found = [address]
    for each in found:
        found += [peer for peer in peers.get(each, ()) if peer not in found]
    return found[1:]


def given_up(record: GpuRecord) -> GpuRecord:
    entries = tuple(entry for entry in record.entries if not entry.is_unwatched)
    return replace(record, expected=False, identified=False, in_service=False, entries=entries)


def trimmed(records: Sequence[GpuRecord]) -> tuple[GpuRecord, ...]:
    """Of the GPUs that have left, those with no fault are forgotten first."""
    former = sorted((each for each in records if not each.expected), key=lambda r: bool(r.entries))
    forgotten = {record.key for record in former[:-MAX_FORMER_GPUS]}
    return tuple(record for record in records if record.key not in forgotten)


def is_listed(record: GpuRecord) -> bool:
    return record.expected and record.id is not None


def _makeup(gpu: Gpu, before: GpuTopology) -> GpuTopology:
    """Returns the GPU's makeup, with what could not be read this time as it was read before."""
    now = gpu.topology
    if now == GpuTopology() and gpu.fault:
        return before
    if [each.id for each in now.slices] != [each.id for each in before.slices]:
        return now
    slices = tuple(
        replace(new, profile=old.profile, is_profile_guessed=old.is_profile_guessed)
        if new.is_profile_guessed and new.traits == old.traits
        else new
        for new, old in zip(now.slices, before.slices, strict=True)
    )
    kept = {name: before.traits[name] for name in gpu.unread_traits if name in before.traits}
    return replace(now, slices=slices, traits=now.traits | kept)


def _new_record(records: Sequence[GpuRecord], vendor: str, gpu: Gpu) -> GpuRecord:
    """The links' baseline stays with the slot, if the card is of the same kind."""
    baselines = (
        record.baseline
        for record in records
        if record.expected
        and (record.pci_address, record.product) == (gpu.pci_address, gpu.product)
    )
    return GpuRecord(vendor, gpu.id, gpu.pci_address, baseline=next(baselines, {}))


def merged(record: GpuRecord, nameless: GpuRecord) -> GpuRecord:
    """Returns the GPU's record with the faults and counts that its slot has gathered."""
    entries = {entry.key: entry for entry in (*record.entries, *nameless.entries)}
    return replace(
        record,
        entries=tuple(entries.values()),
        event_counts=dict(Counter(record.event_counts) + Counter(nameless.event_counts)),
        heard=record.heard | nameless.heard,
    )
