"""What happened, in order: repeats are folded together, and the oldest lines make room."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpunode.health import messages
from gpunode.health.context import HealthContext
from gpunode.health.gpu_state import WAS_RESET, is_withdrawn
from gpunode.health.ledger import ActiveFault, GpuRecord, Ledger
from gpunode.model import Blame, EventKind, HardwareEvent, HistoryEvent, Rule, Withdrawal

# For routine lines and for the rest, each. So a storm of the one never pushes out the other.
MAX_LINES = 250
FOLD_SECONDS = 60
# The pods of today say nothing about an event that is older than this.
MAX_AGE_FOR_PODS = 30

Key = tuple[str | None, str, int | None]


def line(
    kind: EventKind, code: str, text: str, record: GpuRecord | None, context: HealthContext
) -> HistoryEvent:
    event = HistoryEvent(kind, code, text, context.wall_time, context.wall_time)
    if record is None:
        return event
    return replace(event, gpu_id=record.id, serial=record.serial, pci_address=record.pci_address)


def of_signal(
    signal: HardwareEvent, rule: Rule, record: GpuRecord | None, context: HealthContext
) -> HistoryEvent:
    kind = EventKind.FAULT if rule.withdraws else EventKind.EVENT
    event = _judged(kind, rule, messages.account(rule, signal.detail), record, context)
    time = context.wall_time - signal.seconds_ago
    return replace(
        event,
        time=time,
        last_time=time,
        count=signal.count,
        instance=signal.instance,
        process=signal.process,
        caused_by=signal.caused_by,
        pods=event.pods if signal.seconds_ago < MAX_AGE_FOR_PODS else (),
    )


def of_changes(old: GpuRecord, new: GpuRecord, context: HealthContext) -> Iterator[HistoryEvent]:
    """Yields the GPU's own lines. An outage of the host has one line for all of its GPUs."""
    before, after = ({e.key: e for e in each.entries if not e.is_host_wide} for each in (old, new))
    is_unwatched = any(entry.is_unwatched for entry in after.values())
    for key, entry in before.items():
        # One reason for being unwatched that gives way to another has not ended.
        if key not in after and not (is_unwatched and entry.is_unwatched):
            yield _of_end(entry, new, context)
    yield from (of_entry(entry, new, context) for key, entry in after.items() if key not in before)


def of_entry(entry: ActiveFault, record: GpuRecord | None, context: HealthContext) -> HistoryEvent:
    rule = context.rule_for(entry)
    kind = EventKind.FAULT if rule.withdraws else EventKind.WARNING
    event = _judged(kind, rule, messages.account(rule, entry.detail), record, context)
    event = replace(event, caused_by=None if entry.is_host_wide else entry.caused_by)
    if entry.fix is not None:
        return replace(event, text=entry.detail, next_step=entry.fix)
    return replace(event, instance=entry.instance)


def of_widening(entry: ActiveFault, record: GpuRecord, context: HealthContext) -> HistoryEvent:
    """Returns the line for a fault that has outlived its instance. It is not a second fault."""
    text = f"instance {entry.instance} may have changed, so its fault now withdraws the whole GPU"
    return _judged(EventKind.WARNING, context.rule_for(entry), text, record, context)


def extended(ledger: Ledger, happenings: Iterable[HistoryEvent]) -> Ledger:
    if not (news := list(happenings)):
        return ledger
    lines, number = list(ledger.history), ledger.last_number
    open_lines: dict[Key, int] = {}
    for position, event in enumerate(lines):
        _index(open_lines, event, position)
    for event in news:
        earlier = open_lines.get(_key(event))
        if earlier is not None and _repeats(event, lines[earlier]):
            lines[earlier] = _folded(lines[earlier], event)
        elif event.count or event.kind is EventKind.FAULT:  # An echo alone is no news.
            number += 1
            _index(open_lines, event, len(lines))
            lines.append(replace(event, number=number, count=event.count or 1))
    return replace(ledger, history=_trimmed(lines), last_number=number)


def _judged(
    kind: EventKind, rule: Rule, text: str, record: GpuRecord | None, context: HealthContext
) -> HistoryEvent:
    return replace(
        line(kind, rule.code, text, record, context),
        blame=rule.blame,
        action=rule.action,
        next_step=messages.next_step(rule, record, context),
        pods=None if record and record.id else (),
    )


def _of_end(entry: ActiveFault, record: GpuRecord, context: HealthContext) -> HistoryEvent:
    rule = context.rule_for(entry)
    kind = EventKind.CLEARED if entry.withdrawal is Withdrawal.NEVER else EventKind.RECOVERED
    text = "has ended"
    if kind is EventKind.RECOVERED and not rule.withdraws:
        text += ": its rule was changed"
    elif entry.proof or rule.withdrawal is Withdrawal.UNTIL_PROOF:
        text += f": {entry.proof or WAS_RESET}"  # That proof comes with the very poll that ends it.
    if kind is EventKind.RECOVERED and not is_withdrawn(record, context):
        text += "; the GPU is fit for pods again"
    event = line(kind, entry.code, text, record, context)
    return replace(event, instance=entry.instance, blame=rule.blame)


def _key(event: HistoryEvent) -> Key:
    return event.pci_address or event.gpu_id, event.code, event.instance


def _index(open_lines: dict[Key, int], event: HistoryEvent, position: int) -> None:
    """Keeps track of the lines that a repeat may be added to."""
    if event.kind in (EventKind.EVENT, EventKind.FAULT):
        open_lines[_key(event)] = position
    elif not event.kind.is_routine and not event.gpus:
        place = _key(event)[0]
        for key in [each for each in open_lines if place in (None, each[0])]:
            del open_lines[key]


def _repeats(event: HistoryEvent, earlier: HistoryEvent) -> bool:
    """A later event gets a line of its own, since it may be another pod's."""
    if event.kind is not earlier.kind or event.blame is Blame.OPERATOR or event.gpus:
        return False
    if event.caused_by != earlier.caused_by:
        return False
    return event.kind is EventKind.FAULT or abs(event.time - earlier.time) < FOLD_SECONDS


def _folded(earlier: HistoryEvent, repeat: HistoryEvent) -> HistoryEvent:
    # The same event through another channel may say more.
    is_fuller = repeat.text.startswith(earlier.text)
    return replace(
        earlier,
        count=earlier.count + repeat.count,
        last_time=repeat.last_time,
        text=repeat.text if is_fuller else earlier.text,
        process=earlier.process or repeat.process,
    )


def _trimmed(lines: list[HistoryEvent]) -> tuple[HistoryEvent, ...]:
    routine = [each for each in lines if each.kind.is_routine][-MAX_LINES:]
    others = [each for each in lines if not each.kind.is_routine][-MAX_LINES:]
    return tuple(sorted(routine + others, key=lambda event: event.number))
