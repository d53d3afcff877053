"""Pure functions that return the next ledger after a user's command."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gpunode.health import gpu_state, history, identity
from gpunode.health.ledger import GpuRecord, Ledger
from gpunode.health.rules import QUARANTINED, HealthContext
from gpunode.model import Blame, EventKind, HistoryEvent, PauseState, problem_ids
from gpunode.util.errors import GpunodeError
from gpunode.util.text import listed, printable, timestamp


def find_record(ledger: Ledger, name: str, first_vendor: str | None) -> GpuRecord:
    """Returns the record with this UUID, PCI address, serial number or index.

    A bare index means a GPU of `first_vendor`. Raises GpunodeError unless exactly one matches.
    """
    wanted = name.strip().lower()
    matches = [record for record in ledger.records if wanted in _names(record, first_vendor)]
    # An address means the GPU in that slot, then the slot itself, then a GPU that has left it.
    matches = (
        [record for record in matches if record.is_listed]
        or [record for record in matches if record.id is None and record.faults]
        or [record for record in matches if record.id]
        or matches
    )
    if not matches:
        indexes = listed(str(record.index) for record in ledger.records if record.is_listed)
        raise GpunodeError(
            f"no GPU is named {printable(name[:80])!r}. Give a UUID, PCI address, serial number "
            f"or index ({indexes or 'no GPU is known'})"
        )
    if len(matches) > 1:
        keys = listed(record.key for record in matches)
        raise GpunodeError(f"{name} could mean {keys}. Give one of those instead")
    return matches[0]


def quarantine(
    keys: Collection[str], reason: str, ledger: Ledger, context: HealthContext
) -> Ledger:
    """Withdraws these GPUs until they are released."""
    added = gpu_state.new_fault(context.rules[QUARANTINED], reason, context)
    changed = []
    for record in (record for record in ledger.records if record.key in keys):
        others = tuple(fault for fault in record.faults if fault.code != QUARANTINED)
        changed.append(replace(record, faults=(*others, added)))
    events = [history.from_new_fault(added, record, context) for record in changed]
    return _update(ledger, changed, events)


def release(keys: Collection[str], reason: str, ledger: Ledger, context: HealthContext) -> Ledger:
    """Lets these GPUs return to service, or stops expecting those that are missing.

    This is the only way to accept that a host has fewer GPUs. A missing GPU keeps its faults.
    """
    changed, events = [], []
    slots = {record.key: record for record in ledger.records if record.id is None}
    for record in (record for record in ledger.records if record.key in keys):
        text = reason
        if record.is_missing:
            released, text = identity.stop_expecting(record), f"no longer expected: {reason}"
            # The slot's faults of this boot move to the GPU, and apply again if it comes back.
            if slot := slots.get(record.pci_address or ""):
                released = identity.merge_slot(released, slot)
                changed.append(replace(slot, faults=(), event_counts={}))
        elif record.id is None:  # A slot or switch is never polled, so its faults end here.
            released = replace(record, faults=())
        else:
            released = gpu_state.apply_release(record, context)
        changed.append(released)
        events.append(_operator_event(EventKind.RELEASED, "gpu.released", text, record, context))
    return _update(ledger, changed, events)


def pause(reason: str, seconds: float, ledger: Ledger, context: HealthContext) -> Ledger:
    """Starts a pause for maintenance.

    The GPUs are marked as not in service, so that failures before their return are not outages.
    """
    maintenance = PauseState(reason, context.wall_time + seconds, context.now + seconds)
    records = tuple(
        replace(gpu_state.restart_recovery_delays(record), in_service=False)
        for record in ledger.records
    )
    text = f"until {timestamp(maintenance.until)}: {reason}"
    event = _operator_event(EventKind.PAUSED, problem_ids.AGENT_PAUSED, text, None, context)
    return history.append(replace(ledger, maintenance=maintenance, records=records), [event])


def resume(reason: str, ledger: Ledger, context: HealthContext) -> Ledger:
    """Ends the pause."""
    event = _operator_event(EventKind.RESUMED, "agent.resumed", reason, None, context)
    return history.append(replace(ledger, maintenance=None), [event])


def _names(record: GpuRecord, first_vendor: str | None) -> set[str]:
    """Returns every name by which a user can refer to the record, in lower case."""
    address = record.pci_address or ""
    # NVML pads the PCI domain to eight digits, and lspci omits a domain of zero.
    names = {record.id, record.serial, address, address.zfill(16), address.removeprefix("0000:")}
    if record.is_listed:
        names.add(f"{record.vendor}{record.index}")
        names |= {str(record.index)} if first_vendor in (None, record.vendor) else set()
    return {name.lower() for name in names if name}


def _operator_event(
    kind: EventKind, code: str, text: str, record: GpuRecord | None, context: HealthContext
) -> HistoryEvent:
    return replace(history.new_event(kind, code, text, record, context), blame=Blame.OPERATOR)


def _update(ledger: Ledger, changed: Sequence[GpuRecord], events: Sequence[HistoryEvent]) -> Ledger:
    records = {record.key: record for record in (*ledger.records, *changed)}
    return history.append(replace(ledger, records=tuple(records.values())), events)
