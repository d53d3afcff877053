"""Pure functions from one ledger to the next, by what the sources and the clock say."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gpunode.health import gpu_state, history, identity, layouts, messages, outages
from gpunode.health.context import HealthContext
from gpunode.health.ledger import GpuRecord, Ledger
from gpunode.health.rules import MISSING, UNWATCHED
from gpunode.model import (
    Blame,
    DriverState,
    EventKind,
    Gpu,
    GpuTopology,
    HardwareEvent,
    HistoryEvent,
    Inventory,
    Problem,
    Severity,
)

# Links train for a while after a boot.
BOOT_GRACE = 300
MAX_PODS_IN_A_LINE = 16


def start(ledger: Ledger, boot_id: str | None, context: HealthContext) -> Ledger:
    """When the agent starts. A boot ID that cannot be read, now or then, proves no reboot."""
    records = tuple(map(gpu_state.after_restart, ledger.records))
    lines = (replace(each, pods=()) if each.pods is None else each for each in ledger.history)
    ledger = replace(ledger, records=records, history=tuple(lines))
    if boot_id is not None and boot_id == ledger.boot_id:
        return ledger
    is_rebooted = None not in (boot_id, ledger.boot_id)
    ledger = replace(ledger, boot_id=boot_id, boot_seen_at=context.now, log_position=None)
    if not is_rebooted:
        return ledger
    records = tuple(gpu_state.after_reboot(record, context) for record in records if record.id)
    ledger = replace(ledger, records=records, maintenance=None)
    reboot = history.line(EventKind.REBOOTED, "host.rebooted", gpu_state.REBOOTED, None, context)
    return history.extended(ledger, [reboot])


def note_damage(ledger: Ledger, damage: Problem, context: HealthContext) -> Ledger:
    line = history.line(EventKind.WARNING, damage.id, damage.seen, None, context)
    return history.extended(ledger, [replace(line, blame=Blame.HOST, next_step=damage.fix)])


def apply_poll(observed: Inventory, ledger: Ledger, context: HealthContext) -> Ledger:
    """After one poll of one vendor."""
    ledger = replace(ledger, records=tuple(identity.followed(ledger.records, observed)))
    records = identity.match_records(ledger.records, observed)
    news: list[HistoryEvent] = []
    for key, reason in identity.departures(ledger.records, observed).items():
        records[key] = identity.given_up(records[key])
        news.append(history.line(EventKind.REPLACED, "gpu.replaced", reason, records[key], context))

    gpus = {gpu.id: gpu for gpu in observed.gpus}
    for old in ledger.records:
        if old.key in gpus and identity.is_swapped(old, gpus[old.key]):
            reason = f"{gpus[old.key].serial} took its place"
            news.append(history.line(EventKind.REPLACED, "gpu.replaced", reason, old, context))
    makeups = {each.key: each.topology for each in ledger.records}
    for key in gpus:
        if displaced := layouts.displaced_faults(records[key], makeups.get(key, GpuTopology())):
            records[key] = layouts.widened(records[key], displaced)
            standing = (each for each in displaced if each.proof is None)
            news += (history.of_widening(each, records[key], context) for each in standing)
    judge_links = context.now - ledger.boot_seen_at >= BOOT_GRACE
    listed = [r for r in records.values() if r.vendor == observed.vendor and identity.is_listed(r)]
    polled = [
        (each, gpus.get(each.key) or Gpu(each.key, each.index, fault=why_unseen(each, observed)))
        for each in listed
    ]
    host_wide = outages.host_wide_codes(observed, polled, context)
    for record, gpu in polled:
        records[gpu.id] = gpu_state.apply_poll(record, gpu, judge_links, context, host_wide[gpu.id])
        news += history.of_changes(record, records[gpu.id], context)
    before = [each for each in ledger.records if each.vendor == observed.vendor]
    news += outages.lines(ledger, before, [records[each.key] for each in listed], context)
    ledger = _with_names(ledger, records)
    return history.extended(replace(ledger, records=identity.trimmed([*records.values()])), news)


def apply_events(
    ledger: Ledger, inventory: Inventory, signals: Iterable[HardwareEvent], context: HealthContext
) -> Ledger:
    """After events that concern the vendor whose latest inventory this is."""
    records = {record.key: record for record in ledger.records}
    news: list[HistoryEvent] = []
    for heard in _with_peers(signals, inventory.vendor, ledger.records):
        rule = context.rules[heard.code]
        signal = replace(heard, instance=None) if rule.reaches_all else heard
        if signal.gpu is None and not rule.withdraws:
            news.append(history.of_signal(signal, rule, None, context))
            if signal.switch and (switch := identity.at(records, inventory.vendor, signal.switch)):
                records[switch.key] = gpu_state.note_impaired_switch(switch, signal, context)
            continue
        for place in _places(signal, inventory, records.values()):
            if record := identity.at(records, inventory.vendor, place):
                after = records[record.key] = gpu_state.apply_event(record, signal, context)
                rule = context.rules[gpu_state.filed_under(record, signal, context)]
                news.append(history.of_signal(signal, rule, after, context))
                changes = history.of_changes(record, after, context)
                news += (each for each in changes if each.code != rule.code)
    return history.extended(replace(ledger, records=tuple(records.values())), news)


def is_news(ledger: Ledger, signal: HardwareEvent, context: HealthContext) -> bool:
    """Whether the event may change a verdict, and so cannot wait to be counted with others."""
    if not context.rules[signal.code].withdraws:
        return False
    places = (each for each in ledger.records if signal.gpu in (None, each.id, each.pci_address))
    records = [each for each in places if each.identified or each.id is None]
    return not records or not all(
        any(
            entry.code == gpu_state.filed_under(record, signal, context)
            and entry.instance in (None, signal.instance)
            and entry.proof is None
            for entry in record.entries
        )
        for record in records
    )


def attribute(
    ledger: Ledger, numbers: set[int], pods: Mapping[tuple[str, int | None], Sequence[str]]
) -> Ledger:
    """Give these lines of the history the pods that hold their GPUs or instance."""

    def attributed(line: HistoryEvent) -> HistoryEvent:
        gpu_ids = line.gpus or [line.gpu_id or ""]
        names = dict.fromkeys(
            pod for each in gpu_ids for pod in pods.get((each, line.instance), ())
        )
        return replace(line, pods=tuple(names)[:MAX_PODS_IN_A_LINE])

    lines = (attributed(each) if each.number in numbers else each for each in ledger.history)
    return replace(ledger, history=tuple(lines))


def why_unseen(record: GpuRecord, observed: Inventory) -> Problem:
    if observed.driver.state in (DriverState.READY, DriverState.NO_HARDWARE):
        serial = f" (serial number {record.serial})" if record.serial else ""
        seen = f"the driver no longer shows {messages.name(record)}{serial}"
        fix = (
            "Read `journalctl -k`, then drain the node and reboot. If it was taken out on purpose, "
            f"run `gpunode release {record.id} --reason ...`."
        )
        return Problem(MISSING, Severity.FAULT, seen, fix)
    for problem in observed.problems:
        if problem.severity is Severity.FAULT:
            return problem
    seen = "the GPUs are withdrawn until the driver has started again"
    return Problem(UNWATCHED, Severity.FAULT, seen, "Wait: they return by themselves.")


def _with_peers(
    signals: Iterable[HardwareEvent], vendor: str, records: Sequence[GpuRecord]
) -> Iterator[HardwareEvent]:
    """Yields each signal, and a copy for each linked GPU that it strikes too."""
    for signal in signals:
        yield signal
        if signal.reaches_peers and signal.gpu:
            detail = f"through its link to {signal.gpu}"
            for peer in identity.linked_to(signal.gpu, vendor, records):
                yield replace(signal, gpu=peer, detail=detail, caused_by=signal.gpu)


def _places(signal: HardwareEvent, inventory: Inventory, records: Iterable[GpuRecord]) -> list[str]:
    if signal.gpu:
        return [signal.gpu]
    ours = (each for each in records if each.vendor == inventory.vendor and each.identified)
    on_bus = (each.address for each in inventory.host_pci_devices)
    return list(dict.fromkeys([*(each.pci_address or each.key for each in ours), *on_bus]))


def _with_names(ledger: Ledger, records: Mapping[str, GpuRecord]) -> Ledger:
    """Lines about a slot get the name of the GPU that has turned out to be in it."""
    named = {each.key for each in ledger.records if each.id is None}
    named -= {key for key, each in records.items() if each.id is None}
    if not named:
        return ledger
    heirs = {r.pci_address: r for r in records.values() if r.identified and r.pci_address in named}
    lines = list(ledger.history)
    for position, line in reversed(list(enumerate(lines))):
        if line.kind is EventKind.REBOOTED:
            break
        if line.gpu_id is None and (heir := heirs.get(line.pci_address or "")):
            lines[position] = replace(line, gpu_id=heir.id, serial=heir.serial)
    return replace(ledger, history=tuple(lines))
