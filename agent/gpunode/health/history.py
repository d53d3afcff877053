"""What happened, in order: repeats are folded together, and the oldest lines make room."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpunode.health import wording
from gpunode.health.context import Context
from gpunode.health.judge import WAS_RESET, is_withdrawn
from gpunode.health.ledger import Entry, Ledger, Record
from gpunode.model import Blame, Happening, Kind, Rule, Signal, Withdrawal

# For routine lines and for the rest, each. So a storm of the one never pushes out the other.
MAX_LINES = 250
FOLD_SECONDS = 60
# The pods of today say nothing about an event that is older than this.
MAX_AGE_FOR_PODS = 30

Key = tuple[str | None, str, int | None]


def line(kind: Kind, code: str, text: str, record: Record | None, context: Context) -> Happening:
    happening = Happening(kind, code, text, context.wall_time, context.wall_time)
    if record is None:
        return happening
    return replace(
        happening, gpu_id=record.id, serial=record.serial, pci_address=record.pci_address
    )


def of_signal(signal: Signal, rule: Rule, record: Record | None, context: Context) -> Happening:
    kind = Kind.FAULT if rule.withdraws else Kind.EVENT
    happening = _judged(kind, rule, wording.account(rule, signal.detail), record, context)
    time = context.wall_time - signal.seconds_ago
    return replace(
        happening,
        time=time,
        last_time=time,
        count=signal.count,
        instance=signal.instance,
        process=signal.process,
        caused_by=signal.caused_by,
        pods=happening.pods if signal.seconds_ago < MAX_AGE_FOR_PODS else (),
    )


def of_changes(old: Record, new: Record, context: Context) -> Iterator[Happening]:
    """Yields the GPU's own lines. An outage of the host has one line for all of its GPUs."""
    before, after = ({e.key: e for e in each.entries if not e.is_host_wide} for each in (old, new))
    is_unwatched = any(entry.is_unwatched for entry in after.values())
    for key, entry in before.items():
        # One reason for being unwatched that gives way to another has not ended.
        if key not in after and not (is_unwatched and entry.is_unwatched):
            yield _of_end(entry, new, context)
    yield from (of_entry(entry, new, context) for key, entry in after.items() if key not in before)


def of_entry(entry: Entry, record: Record | None, context: Context) -> Happening:
    rule = context.rule_for(entry)
    kind = Kind.FAULT if rule.withdraws else Kind.WARNING
    happening = _judged(kind, rule, wording.account(rule, entry.detail), record, context)
    happening = replace(happening, caused_by=None if entry.is_host_wide else entry.caused_by)
    if entry.fix is not None:
        return replace(happening, text=entry.detail, next_step=entry.fix)
    return replace(happening, instance=entry.instance)


def of_widening(entry: Entry, record: Record, context: Context) -> Happening:
    """Returns the line for a fault that has outlived its instance. It is not a second fault."""
    text = f"instance {entry.instance} may have changed, so its fault now withdraws the whole GPU"
    return _judged(Kind.WARNING, context.rule_for(entry), text, record, context)


def extended(ledger: Ledger, happenings: Iterable[Happening]) -> Ledger:
    if not (news := list(happenings)):
        return ledger
    lines, number = list(ledger.history), ledger.last_number
    open_lines: dict[Key, int] = {}
    for position, happening in enumerate(lines):
        _index(open_lines, happening, position)
    for happening in news:
        earlier = open_lines.get(_key(happening))
        if earlier is not None and _repeats(happening, lines[earlier]):
            lines[earlier] = _folded(lines[earlier], happening)
        elif happening.count or happening.kind is Kind.FAULT:  # An echo alone is no news.
            number += 1
            _index(open_lines, happening, len(lines))
            lines.append(replace(happening, number=number, count=happening.count or 1))
    return replace(ledger, history=_trimmed(lines), last_number=number)


def _judged(
    kind: Kind, rule: Rule, text: str, record: Record | None, context: Context
) -> Happening:
    return replace(
        line(kind, rule.code, text, record, context),
        blame=rule.blame,
        action=rule.action,
        next_step=wording.next_step(rule, record, context),
        pods=None if record and record.id else (),
    )


def _of_end(entry: Entry, record: Record, context: Context) -> Happening:
    rule = context.rule_for(entry)
    kind = Kind.CLEARED if entry.withdrawal is Withdrawal.NEVER else Kind.RECOVERED
    text = "has ended"
    if kind is Kind.RECOVERED and not rule.withdraws:
        text += ": its rule was changed"
    elif entry.proof or rule.withdrawal is Withdrawal.UNTIL_PROOF:
        text += f": {entry.proof or WAS_RESET}"  # That proof comes with the very poll that ends it.
    if kind is Kind.RECOVERED and not is_withdrawn(record, context):
        text += "; the GPU is fit for pods again"
    happening = line(kind, entry.code, text, record, context)
    return replace(happening, instance=entry.instance, blame=rule.blame)


def _key(happening: Happening) -> Key:
    return happening.pci_address or happening.gpu_id, happening.code, happening.instance


def _index(open_lines: dict[Key, int], happening: Happening, position: int) -> None:
    """Keeps track of the lines that a repeat may be added to."""
    if happening.kind in (Kind.EVENT, Kind.FAULT):
        open_lines[_key(happening)] = position
    elif not happening.kind.is_routine and not happening.gpus:
        place = _key(happening)[0]
        for key in [each for each in open_lines if place in (None, each[0])]:
            del open_lines[key]


def _repeats(happening: Happening, earlier: Happening) -> bool:
    """A later event gets a line of its own, since it may be another pod's."""
    if happening.kind is not earlier.kind or happening.blame is Blame.OPERATOR or happening.gpus:
        return False
    if happening.caused_by != earlier.caused_by:
        return False
    return happening.kind is Kind.FAULT or abs(happening.time - earlier.time) < FOLD_SECONDS


def _folded(earlier: Happening, repeat: Happening) -> Happening:
    # The same event through another channel may say more.
    is_fuller = repeat.text.startswith(earlier.text)
    return replace(
        earlier,
        count=earlier.count + repeat.count,
        last_time=repeat.last_time,
        text=repeat.text if is_fuller else earlier.text,
        process=earlier.process or repeat.process,
    )


def _trimmed(lines: list[Happening]) -> tuple[Happening, ...]:
    routine = [each for each in lines if each.kind.is_routine][-MAX_LINES:]
    others = [each for each in lines if not each.kind.is_routine][-MAX_LINES:]
    return tuple(sorted(routine + others, key=lambda happening: happening.number))
