"""Pure functions that return the next ledger after the agent's start, a poll or hardware events."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gpunode.health import gpu_state, history, identity, outages
from gpunode.health.ledger import GpuRecord, Ledger
from gpunode.health.messages import absence_problem
from gpunode.health.recovery import PROOF_REBOOT
from gpunode.health.rules import HealthContext
from gpunode.model import (
    Blame,
    EventKind,
    Gpu,
    GpuTopology,
    HardwareEvent,
    HistoryEvent,
    Inventory,
    Problem,
)

# Links are not checked for this long after a boot, because they may still be training.
BOOT_GRACE = 300


def apply_start(ledger: Ledger, boot_id: str | None, context: HealthContext) -> Ledger:
    """Returns the stored ledger, updated for the agent's start and for any reboot before it.

    If either the stored or the current boot ID is unknown, no reboot is assumed.
    """
    records = tuple(map(gpu_state.restart_recovery_delays, ledger.records))
    events = (replace(event, pods=()) if event.pods is None else event for event in ledger.history)
    ledger = replace(ledger, records=records, history=tuple(events))
    if boot_id is not None and boot_id == ledger.boot_id:
        return ledger
    is_rebooted = None not in (boot_id, ledger.boot_id)
    ledger = replace(ledger, boot_id=boot_id, boot_seen_at=context.now, log_position=None)
    if not is_rebooted:
        return ledger
    records = tuple(gpu_state.apply_reboot(record, context) for record in records if record.id)
    reboot = history.new_event(EventKind.REBOOTED, "host.rebooted", PROOF_REBOOT, None, context)
    return history.append(replace(ledger, records=records, maintenance=None), [reboot])


def record_damage(ledger: Ledger, damage: Problem, context: HealthContext) -> Ledger:
    """Returns the ledger with a history event which says that a ledger file was damaged."""
    event = history.new_event(EventKind.WARNING, damage.id, damage.seen, None, context)
    return history.append(ledger, [replace(event, blame=Blame.HOST, next_step=damage.fix)])


def apply_poll(inventory: Inventory, ledger: Ledger, context: HealthContext) -> Ledger:
    """Returns the ledger after one poll of one vendor's GPUs."""
    ledger = replace(ledger, records=tuple(identity.follow_moved_cards(ledger.records, inventory)))
    records = identity.match_records(ledger.records, inventory)
    gpus = {gpu.id: gpu for gpu in inventory.gpus}
    new_events: list[HistoryEvent] = []

    def replaced(record: GpuRecord, reason: str) -> HistoryEvent:
        return history.new_event(EventKind.REPLACED, "gpu.replaced", reason, record, context)

    # First account for changes to the hardware: cards that have left, and new partitions.
    for key, reason in identity.removed_on_purpose(ledger.records, inventory).items():
        records[key] = identity.stop_expecting(records[key])
        new_events.append(replaced(records[key], reason))
    for old in ledger.records:
        if old.key in gpus and identity.is_swapped(old, gpus[old.key]):
            new_events.append(replaced(old, f"{gpus[old.key].serial} took its place"))
    old_topologies = {record.key: record.topology for record in ledger.records}
    for key in gpus:
        old_topology = old_topologies.get(key, GpuTopology())
        records[key], widened = gpu_state.apply_new_partitions(records[key], old_topology)
        unfixed = (fault for fault in widened if fault.proof is None)
        new_events += (
            history.from_widened_fault(fault, records[key], context) for fault in unfixed
        )

    # Then apply the readings. An expected GPU that is absent gets a fault that says why.
    def absent_gpu(record: GpuRecord) -> Gpu:
        return Gpu(record.key, record.index, fault=absence_problem(record, inventory))

    check_links = context.now - ledger.boot_seen_at >= BOOT_GRACE
    listed = identity.listed_records(records.values(), inventory.vendor)
    polled = [(record, gpus.get(record.key) or absent_gpu(record)) for record in listed]
    host_wide = outages.host_wide_codes(inventory, polled, context)
    for record, gpu in polled:
        records[gpu.id] = gpu_state.apply_poll(record, gpu, check_links, context, host_wide[gpu.id])
        new_events += history.from_changed_faults(record, records[gpu.id], context)
    before = [record for record in ledger.records if record.vendor == inventory.vendor]
    after = [records[record.key] for record in listed]
    new_events += outages.history_events(ledger, before, after, context)

    ledger = _identify_slot_events(ledger, records)
    ledger = replace(ledger, records=identity.limit_former_gpus([*records.values()]))
    return history.append(ledger, new_events)


def apply_events(
    ledger: Ledger, inventory: Inventory, events: Iterable[HardwareEvent], context: HealthContext
) -> Ledger:
    """Returns the ledger after hardware events of the vendor whose latest inventory is given."""
    vendor = inventory.vendor
    records = {record.key: record for record in ledger.records}
    new_events: list[HistoryEvent] = []
    for reported in _spread_to_peers(events, vendor, ledger.records):
        rule = context.rules[reported.code]
        event = replace(reported, instance=None) if rule.affects_whole_gpu else reported
        if event.gpu is None and not rule.withdraws:
            new_events.append(history.from_hardware_event(event, rule, None, context))
            if switch := event.switch and identity.record_for_event(records, vendor, event.switch):
                records[switch.key] = gpu_state.apply_switch_event(switch, event, context)
            continue
        for target in _affected_gpus(event, inventory, records.values()):
            if record := identity.record_for_event(records, vendor, target):
                after = records[record.key] = gpu_state.apply_event(record, event, context)
                rule = context.rules[gpu_state.counted_code(record, event, context)]
                new_events.append(history.from_hardware_event(event, rule, after, context))
                changes = history.from_changed_faults(record, after, context)
                new_events += (change for change in changes if change.code != rule.code)
    return history.append(replace(ledger, records=tuple(records.values())), new_events)


def may_change_verdict(ledger: Ledger, event: HardwareEvent, context: HealthContext) -> bool:
    """Returns whether the event may add a fault, or cancel the proof of one."""
    if not context.rules[event.code].withdraws:
        return False
    records = [
        record
        for record in ledger.records
        if event.gpu in (None, record.id, record.pci_address)
        if record.identified or record.id is None
    ]
    return not records or not all(
        any(
            fault.code == gpu_state.counted_code(record, event, context)
            and fault.instance in (None, event.instance)
            and fault.proof is None
            for fault in record.faults
        )
        for record in records
    )


def _spread_to_peers(
    events: Iterable[HardwareEvent], vendor: str, records: Sequence[GpuRecord]
) -> Iterator[HardwareEvent]:
    """Yields each event, and a copy for each linked GPU that it also affects."""
    for event in events:
        yield event
        if event.affects_peers and event.gpu:
            detail = f"through its link to {event.gpu}"
            for peer in identity.linked_addresses(event.gpu, vendor, records):
                yield replace(event, gpu=peer, detail=detail, caused_by=event.gpu)


def _affected_gpus(
    event: HardwareEvent, inventory: Inventory, records: Iterable[GpuRecord]
) -> list[str]:
    """Returns the address or ID of the event's GPU, or of all of the vendor's if it names none."""
    if event.gpu:
        return [event.gpu]
    identified = (
        record.pci_address or record.key
        for record in records
        if record.vendor == inventory.vendor and record.identified
    )
    on_bus = (device.address for device in inventory.host_pci_devices)
    return list(dict.fromkeys([*identified, *on_bus]))


def _identify_slot_events(ledger: Ledger, records: Mapping[str, GpuRecord]) -> Ledger:
    """Adds a newly identified GPU's ID and serial number to its slot's events of this boot."""
    merged_slots = {record.key for record in ledger.records if record.id is None}
    merged_slots -= {key for key, record in records.items() if record.id is None}
    if not merged_slots:
        return ledger
    by_address = {
        record.pci_address: record
        for record in records.values()
        if record.identified and record.pci_address in merged_slots
    }
    events = list(ledger.history)
    for position, event in reversed(list(enumerate(events))):
        if event.kind is EventKind.REBOOTED:
            break
        if event.gpu_id is None and (record := by_address.get(event.pci_address or "")):
            events[position] = replace(event, gpu_id=record.id, serial=record.serial)
    return replace(ledger, history=tuple(events))
