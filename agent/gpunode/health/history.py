"""Creates history events and appends them to the ledger. Repeats are merged."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpunode.health import messages
from gpunode.health.gpu_state import is_withdrawn
from gpunode.health.ledger import ActiveFault, GpuRecord, Ledger
from gpunode.health.recovery import PROOF_RESET
from gpunode.health.rules import HealthContext
from gpunode.model import Blame, EventKind, HardwareEvent, HistoryEvent, Rule, Withdrawal

# Routine events and the others each have this limit, so that a storm of one never drops the other.
MAX_EVENTS = 250
MERGE_WINDOW_SECONDS = 60
# The pods that run at present say nothing about an event that is older than this.
MAX_AGE_FOR_PODS = 30

# The GPU or slot, the code and the instance. Only events with the same key are merged.
_Key = tuple[str | None, str, int | None]


def new_event(
    kind: EventKind, code: str, text: str, record: GpuRecord | None, context: HealthContext
) -> HistoryEvent:
    """Returns a history event of this GPU, or of the host if `record` is None."""
    event = HistoryEvent(kind, code, text, context.wall_time, context.wall_time)
    if record is None:
        return event
    return replace(event, gpu_id=record.id, serial=record.serial, pci_address=record.pci_address)


def from_hardware_event(
    source: HardwareEvent, rule: Rule, record: GpuRecord | None, context: HealthContext
) -> HistoryEvent:
    kind = EventKind.FAULT if rule.withdraws else EventKind.EVENT
    event = _from_rule(kind, rule, messages.describe(rule, source.detail), record, context)
    time = context.wall_time - source.seconds_ago
    return replace(
        event,
        time=time,
        last_time=time,
        count=source.count,
        instance=source.instance,
        process=source.process,
        caused_by=source.caused_by,
        pods=event.pods if source.seconds_ago < MAX_AGE_FOR_PODS else (),
    )


def from_changed_faults(
    old: GpuRecord, new: GpuRecord, context: HealthContext
) -> Iterator[HistoryEvent]:
    """Yields an event for each of the GPU's own faults that has ended or begun.

    An outage of the host is left out, because it has one event for all of its GPUs.
    """
    before, after = (
        {fault.key: fault for fault in record.faults if not fault.is_host_wide}
        for record in (old, new)
    )
    is_unwatched = any(fault.is_unwatched for fault in after.values())
    for key, fault in before.items():
        # A GPU that is still unwatched, for a different reason, has not recovered.
        if key not in after and not (is_unwatched and fault.is_unwatched):
            yield _from_ended_fault(fault, new, context)
    for key, fault in after.items():
        if key not in before:
            yield from_new_fault(fault, new, context)


def from_new_fault(
    fault: ActiveFault, record: GpuRecord | None, context: HealthContext
) -> HistoryEvent:
    rule = context.rule_for(fault)
    kind = EventKind.FAULT if rule.withdraws else EventKind.WARNING
    event = _from_rule(kind, rule, messages.describe(rule, fault.detail), record, context)
    event = replace(event, caused_by=None if fault.is_host_wide else fault.caused_by)
    if fault.fix is not None:
        return replace(event, text=fault.detail, next_step=fault.fix)
    return replace(event, instance=fault.instance)


def from_widened_fault(
    fault: ActiveFault, record: GpuRecord, context: HealthContext
) -> HistoryEvent:
    """Returns the event for a fault whose instance has changed: a warning, not a second fault."""
    text = f"instance {fault.instance} may have changed, so its fault now withdraws the whole GPU"
    return _from_rule(EventKind.WARNING, context.rule_for(fault), text, record, context)


def append(ledger: Ledger, new_events: Iterable[HistoryEvent]) -> Ledger:
    """Returns the ledger with each new event numbered and appended, or merged as a repeat."""
    if not (additions := list(new_events)):
        return ledger
    events, number = list(ledger.history), ledger.last_number
    mergeable: dict[_Key, int] = {}
    for position, event in enumerate(events):
        _update_mergeable(mergeable, event, position)
    for event in additions:
        earlier = mergeable.get(_key(event))
        if earlier is not None and _is_repeat(event, events[earlier]):
            events[earlier] = _merge(events[earlier], event)
        elif event.count or event.kind is EventKind.FAULT:  # A duplicate has a count of zero.
            number += 1
            _update_mergeable(mergeable, event, len(events))
            events.append(replace(event, number=number, count=event.count or 1))
    return replace(ledger, history=_drop_oldest(events), last_number=number)


def _from_rule(
    kind: EventKind, rule: Rule, text: str, record: GpuRecord | None, context: HealthContext
) -> HistoryEvent:
    return replace(
        new_event(kind, rule.code, text, record, context),
        blame=rule.blame,
        action=rule.action,
        next_step=messages.next_step(rule, record, context),
        pods=None if record and record.id else (),
    )


def _from_ended_fault(
    fault: ActiveFault, record: GpuRecord, context: HealthContext
) -> HistoryEvent:
    rule = context.rule_for(fault)
    kind = EventKind.CLEARED if fault.withdrawal is Withdrawal.NEVER else EventKind.RECOVERED
    text = "has ended"
    if kind is EventKind.RECOVERED and not rule.withdraws:
        text += ": its rule was changed"
    elif fault.proof or rule.withdrawal is Withdrawal.UNTIL_PROOF:
        # A reset is detected by the poll that ends the fault, so the old record lacks that proof.
        text += f": {fault.proof or PROOF_RESET}"
    if kind is EventKind.RECOVERED and not is_withdrawn(record, context):
        text += "; the GPU can take pods again"
    event = new_event(kind, fault.code, text, record, context)
    return replace(event, instance=fault.instance, blame=rule.blame)


def _key(event: HistoryEvent) -> _Key:
    return event.pci_address or event.gpu_id, event.code, event.instance


def _update_mergeable(mergeable: dict[_Key, int], event: HistoryEvent, position: int) -> None:
    """Updates the positions of the events that a repeat may be merged into.

    After a recovery, a release, a reboot or the like, a repeat gets an event of its own.
    """
    if event.kind in (EventKind.EVENT, EventKind.FAULT):
        mergeable[_key(event)] = position
    elif not event.kind.is_routine and not event.gpus:
        gpu = _key(event)[0]
        for key in [key for key in mergeable if gpu in (None, key[0])]:
            del mergeable[key]


def _is_repeat(event: HistoryEvent, earlier: HistoryEvent) -> bool:
    """Returns whether an event is merged into an earlier one with the same key.

    A harmless event is merged only within the window, because a later one may be another pod's.
    """
    if event.kind is not earlier.kind or event.blame is Blame.OPERATOR or event.gpus:
        return False
    if event.caused_by != earlier.caused_by:
        return False
    return event.kind is EventKind.FAULT or abs(event.time - earlier.time) < MERGE_WINDOW_SECONDS


def _merge(earlier: HistoryEvent, repeat: HistoryEvent) -> HistoryEvent:
    # Another channel may report the same event with more detail.
    extends_text = repeat.text.startswith(earlier.text)
    return replace(
        earlier,
        count=earlier.count + repeat.count,
        last_time=repeat.last_time,
        text=repeat.text if extends_text else earlier.text,
        process=earlier.process or repeat.process,
    )


def _drop_oldest(events: list[HistoryEvent]) -> tuple[HistoryEvent, ...]:
    routine = [event for event in events if event.kind.is_routine][-MAX_EVENTS:]
    others = [event for event in events if not event.kind.is_routine][-MAX_EVENTS:]
    return tuple(sorted(routine + others, key=lambda event: event.number))
