"""Pure functions from one ledger to the next, by what an operator says."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gpunode.health import gpu_state, history, identity
from gpunode.health.context import HealthContext
from gpunode.health.ledger import GpuRecord, Ledger
from gpunode.health.rules import MISSING, QUARANTINED
from gpunode.model import Blame, EventKind, HistoryEvent, Maintenance, problem_ids
from gpunode.util.errors import GpunodeError
from gpunode.util.text import listed, printable, timestamp


def find(ledger: Ledger, name: str, first_vendor: str | None) -> GpuRecord:
    """The GPU with this UUID, PCI address, serial number or index. Never a guess."""
    wanted = name.strip().lower()
    matches = [record for record in ledger.records if wanted in _names(record, first_vendor)]
    # An address means the GPU that is there, or else the slot, before any GPU that has left it.
    matches = (
        [each for each in matches if identity.is_listed(each)]
        or [each for each in matches if each.id is None and each.entries]
        or [each for each in matches if each.id]
        or matches
    )
    if not matches:
        known = listed(str(each.index) for each in ledger.records if identity.is_listed(each))
        raise GpunodeError(
            f"no GPU is named {printable(name[:80])!r}. Give a UUID, PCI address, serial number "
            f"or index ({known or 'no GPU is known'})"
        )
    if len(matches) > 1:
        raise GpunodeError(f"{name} could mean {listed(each.key for each in matches)}: name one")
    return matches[0]


def quarantine(
    keys: Collection[str], reason: str, ledger: Ledger, context: HealthContext
) -> Ledger:
    entry = gpu_state.new_entry(context.rules[QUARANTINED], reason, context)
    changed = []
    for record in (each for each in ledger.records if each.key in keys):
        others = tuple(each for each in record.entries if each.code != QUARANTINED)
        changed.append(replace(record, entries=(*others, entry)))
    return _with(ledger, changed, [history.of_entry(entry, each, context) for each in changed])


def release(keys: Collection[str], reason: str, ledger: Ledger, context: HealthContext) -> Ledger:
    """A GPU that is missing is given up, with its faults. That is the one way to accept fewer."""
    changed, news = [], []
    slots = {each.key: each for each in ledger.records if each.id is None}
    for record in (each for each in ledger.records if each.key in keys):
        if record.suffers(MISSING):
            released, text = identity.given_up(record), f"no longer expected: {reason}"
            # What the kernel said of its slot in this boot leaves with it, and returns with it.
            if slot := slots.get(record.pci_address or ""):
                released = identity.merged(released, slot)
                changed.append(replace(slot, entries=(), event_counts={}))
        elif record.id is None:  # No poll will ever look at it.
            released, text = replace(record, entries=()), reason
        else:
            released, text = gpu_state.release(record, "an operator released it", context), reason
        changed.append(released)
        news.append(_order(EventKind.RELEASED, "gpu.released", text, record, context))
    return _with(ledger, changed, news)


def pause(reason: str, seconds: float, ledger: Ledger, context: HealthContext) -> Ledger:
    """What goes wrong until the GPUs are back is part of the work, and counts as no outage."""
    maintenance = Maintenance(reason, context.wall_time + seconds, context.now + seconds)
    records = tuple(
        replace(gpu_state.after_restart(each), in_service=False) for each in ledger.records
    )
    text = f"until {timestamp(maintenance.until)}: {reason}"
    line = _order(EventKind.PAUSED, problem_ids.AGENT_PAUSED, text, None, context)
    return history.extended(replace(ledger, maintenance=maintenance, records=records), [line])


def resume(reason: str, ledger: Ledger, context: HealthContext) -> Ledger:
    line = _order(EventKind.RESUMED, "agent.resumed", reason, None, context)
    return history.extended(replace(ledger, maintenance=None), [line])


def _names(record: GpuRecord, first_vendor: str | None) -> set[str]:
    address = record.pci_address or ""
    # NVML pads an address's domain to eight digits, and lspci leaves out a zero one.
    names = {record.id, record.serial, address, address.zfill(16), address.removeprefix("0000:")}
    if identity.is_listed(record):
        names.add(f"{record.vendor}{record.index}")
        names |= {str(record.index)} if first_vendor in (None, record.vendor) else set()
    return {name.lower() for name in names if name}


def _order(
    kind: EventKind, code: str, text: str, record: GpuRecord | None, context: HealthContext
) -> HistoryEvent:
    return replace(history.line(kind, code, text, record, context), blame=Blame.OPERATOR)


def _with(ledger: Ledger, changed: Sequence[GpuRecord], news: Sequence[HistoryEvent]) -> Ledger:
    records = {record.key: record for record in (*ledger.records, *changed)}
    return history.extended(replace(ledger, records=tuple(records.values())), news)
