"""Pure functions that move one GPU's record on: by a poll, an event, a reboot or an operator."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from gpunode.health.context import HealthContext
from gpunode.health.ledger import HOST, ActiveFault, GpuRecord
from gpunode.health.rules import ALLOCATE_FAILED, FLAPPING, family_of
from gpunode.model import Action, Gpu, HardwareEvent, LinkReading, Problem, Rule, Withdrawal

HOLD_FACTOR = 4
# The first outage and two relapses are held. The next one is latched.
MAX_OUTAGES = 3
# The agent's own failures are never latched, so their hold grows further: to about an hour.
MAX_ADMISSION_RELAPSES = 4
OUTAGE_MEMORY = 24 * 3600
EXCUSED_POLLS = 2
# An event prompts polls at once, and the driver may update its count only after those.
LATE_READING_SECONDS = 60
MAX_AWAITED = 16
MAX_ENTRIES = 64
MAX_COUNTED_CODES = 64
REBOOTED = "the host was rebooted"
WAS_RESET = "the driver no longer asks for a reset"

Probes = Mapping[str, str | None]


def apply_poll(
    record: GpuRecord,
    gpu: Gpu,
    judge_links: bool,
    context: HealthContext,
    host_wide: Collection[str],
) -> GpuRecord:
    """Returns the record after one poll.

    For a GPU that the poll did not show, `gpu.fault` says why. `host_wide` has the codes in this
    poll that are not the GPU's own.
    """
    record, probes = _interpret(record, gpu, judge_links, context)
    record = _note_findings(record, probes, host_wide, context)
    if any(context.rules[code].proves_reset for code in _found(probes)):
        record = _awaiting_reset(record)
    if gpu.fault:
        return _note_unwatched(record, gpu.fault, gpu.fault.id in host_wide, context)
    record = _close_what_has_ended(_accept_reset(record, probes, context), probes, context)
    return replace(record, in_service=record.in_service or not is_withdrawn(record, context))


def apply_event(record: GpuRecord, signal: HardwareEvent, context: HealthContext) -> GpuRecord:
    """After an event. A harmless one is only counted, and so clears nothing."""
    code = filed_under(record, signal, context)
    if not signal.caused_by:
        counts = {**record.event_counts, code: record.event_counts.get(code, 0) + signal.count}
        record = replace(record, event_counts=counts, heard={**record.heard, code: EXCUSED_POLLS})
        record = _awaiting_reading(record, signal, context)
    if not (rule := context.rules[code]).withdraws:
        return record
    # With no room for more, a partition's fault goes to the whole GPU.
    instance = signal.instance if len(record.entries) < MAX_ENTRIES else None
    entry = new_entry(rule, signal.detail, context)
    since = entry.since - signal.seconds_ago
    entry = replace(entry, instance=instance, since=since, caused_by=signal.caused_by)
    record = add_entry(record, entry, context)
    return _awaiting_reset(record) if rule.proves_reset else record


def note_impaired_switch(
    record: GpuRecord, signal: HardwareEvent, context: HealthContext
) -> GpuRecord:
    """Returns a switch's record with a warning, which stays until a reboot or a release."""
    if len(record.entries) >= MAX_ENTRIES:
        return record
    entry = new_entry(context.rules[signal.code], signal.detail, context)
    entry = replace(entry, since=entry.since - signal.seconds_ago)
    return add_entry(replace(record, is_switch=True), entry, context)


def filed_under(record: GpuRecord, signal: HardwareEvent, context: HealthContext) -> str:
    """Past a limit, the codes that nobody knows share their family's."""
    code = signal.code
    has_room = code in record.event_counts or len(record.event_counts) < MAX_COUNTED_CODES
    return code if has_room or code in context.rules.table else family_of(code)


def after_reboot(record: GpuRecord, context: HealthContext) -> GpuRecord:
    """Passing faults are forgotten, and those that a reboot mends have their proof."""
    kept = {Withdrawal.UNTIL_PROOF: REBOOTED, Withdrawal.UNTIL_RELEASE: None}
    entries = tuple(
        replace(entry, proof=entry.proof or kept[withdrawal], clean_since=None)
        for entry in record.entries
        if (withdrawal := context.rule_for(entry).withdrawal) in kept
    )
    fresh = replace(record, identified=False, in_service=False, bad_polls={}, outages=())
    return replace(fresh, heard={}, awaited={}, excused={}, admission_failures=(), entries=entries)


def after_restart(record: GpuRecord) -> GpuRecord:
    """Time in which nobody watched does not count towards a hold."""
    entries = tuple(replace(entry, clean_since=None) for entry in record.entries)
    return replace(record, entries=entries)


def release(record: GpuRecord, proof: str, context: HealthContext) -> GpuRecord:
    """The operator vouches for the GPU. What the next poll still finds stays all the same."""
    for_good = [
        entry.code
        for entry in record.entries
        if entry.polled and context.rule_for(entry).action is Action.REPLACE
    ]
    short_links = [entry.code for entry in record.entries if entry.code in record.baseline]
    return replace(
        record,
        entries=tuple(replace(entry, proof=proof) for entry in record.entries),
        waived=tuple(sorted({*record.waived, *for_good, *short_links})),
        baseline={},
        outages=(),
        admission_failures=(),
    )


def new_entry(rule: Rule, detail: str, context: HealthContext) -> ActiveFault:
    entry = ActiveFault(rule.code, detail, context.wall_time, rule.action, rule.withdrawal)
    return replace(entry, by_override=rule.is_overridden)


def add_entry(record: GpuRecord, entry: ActiveFault, context: HealthContext) -> GpuRecord:
    """Seeing a fault again voids its proof and restarts its hold."""
    for position, old in enumerate(record.entries):
        if old.key == entry.key:
            # What will pass is told as it is now. Of the rest, the first telling is the cause.
            is_passing = entry.withdrawal in (Withdrawal.NEVER, Withdrawal.WHILE_SEEN)
            detail = entry.detail if entry.polled and is_passing else old.detail or entry.detail
            # A fault that is the GPU's own stays so, whatever else has the same symptom.
            caused_by = old.caused_by and entry.caused_by
            entry = replace(entry, since=old.since, detail=detail, caused_by=caused_by)
            entries = (*record.entries[:position], entry, *record.entries[position + 1 :])
            return replace(record, entries=entries)
    is_outage = entry.withdrawal is Withdrawal.WHILE_SEEN and _was_working(record, context)
    record = replace(record, entries=(*record.entries, entry))
    if not is_outage or entry.caused_by:
        return record
    if entry.code == ALLOCATE_FAILED:
        return replace(record, admission_failures=_with_now(record.admission_failures, context))
    return _note_outage(record, context)


def hold_seconds(record: GpuRecord, entry: ActiveFault, context: HealthContext) -> float:
    """Returns how long a passing fault must have been gone before it ends.

    It is zero before the GPU's first service in this boot, when kubelet may be readmitting pods.
    """
    if entry.caused_by:
        relapses = 0
    elif entry.code == ALLOCATE_FAILED:
        relapses = min(len(record.admission_failures[1:]), MAX_ADMISSION_RELAPSES)
    else:
        relapses = min(len(record.outages[1:]), MAX_OUTAGES - 1)
    return context.config.hold_seconds * int(HOLD_FACTOR**relapses) if record.in_service else 0


def is_withdrawn(record: GpuRecord, context: HealthContext) -> bool:
    return any(context.rule_for(entry).withdraws for entry in record.entries)


def _was_working(record: GpuRecord, context: HealthContext) -> bool:
    """Returns whether the GPU was in service, or only waited out the hold after a host's outage."""
    return record.in_service and not any(
        context.rule_for(entry).withdraws
        and not (entry.is_host_wide and entry.clean_since is not None)
        for entry in record.entries
    )


def _with_now(times: tuple[float, ...], context: HealthContext) -> tuple[float, ...]:
    return (*(at for at in times if 0 <= context.now - at < OUTAGE_MEMORY), context.now)


def _note_outage(record: GpuRecord, context: HealthContext) -> GpuRecord:
    record = replace(record, outages=_with_now(record.outages, context))
    if len(record.outages) <= MAX_OUTAGES:
        return record
    detail = f"{len(record.outages)} times in {OUTAGE_MEMORY // 3600} hours"
    latch = new_entry(context.rules[FLAPPING], detail, context)
    return replace(add_entry(record, latch, context), outages=())


def _interpret(
    record: GpuRecord, gpu: Gpu, judge_links: bool, context: HealthContext
) -> tuple[GpuRecord, Probes]:
    """The GPU's readings in the light of its past."""
    baseline = dict(record.baseline)
    probes = dict(gpu.probes)
    for code, link in gpu.links.items():
        if not link.may_rest and not link.is_off:
            baseline[code] = max(link.value, baseline.get(code, 0))
        if judge_links:
            probes |= _link_probe(code, link, baseline.get(code), code in record.waived)
    record = _excuse(record, probes, context) if probes else record
    waived = tuple(code for code in record.waived if _needs_waiver(code, gpu, judge_links))
    # These are left out rather than called clean, so that a harmless event clears nothing.
    for code, detail in _found(probes).items():
        if (code in waived and code not in gpu.links) or record.excused.get(code) == detail:
            del probes[code]
    return replace(record, baseline=baseline, waived=waived), probes


def _link_probe(code: str, link: LinkReading, best: int | None, is_waived: bool) -> Probes:
    """The link's finding, or nothing if this reading cannot tell.

    A waiver accepts a link that is below what is expected, but not one that gets worse.
    """
    expected = None if is_waived else link.expected
    limits = [limit for limit in (best, expected) if limit is not None]
    if link.is_off or (limits and link.value >= max(limits)):
        return {code: None}
    if link.may_rest:
        return {}
    if best is not None and link.value < best:
        return {code: f"{link.value}, down from {best}"}
    return {code: f"{link.value} of {expected}"}


def _needs_waiver(code: str, gpu: Gpu, judge_links: bool) -> bool:
    """Whether what an operator has accepted may still be there."""
    if link := gpu.links.get(code):
        return not judge_links or link.is_off or link.value < (link.expected or 0)
    return gpu.probes.get(code, "") is not None


def _excuse(record: GpuRecord, probes: Probes, context: HealthContext) -> GpuRecord:
    """Returns the record with the readings that its events account for.

    An event accounts for what the next polls read. If they show nothing new, it accounts for one
    new value within LATE_READING_SECONDS, and for no later one.
    """
    awaited = {
        code: [at for at in times if context.now - at <= LATE_READING_SECONDS]
        for code, times in record.awaited.items()
    }
    excused = {code: was for code, was in record.excused.items() if probes.get(code, was) == was}
    for code, detail in _found(probes).items():
        event = context.rules[code].excused_by or ""
        if code not in excused and (event in record.heard or awaited.get(event)):
            excused[code] = detail
            awaited[event] = awaited.get(event, [])[1:]
    heard = {code: polls - 1 for code, polls in record.heard.items() if polls > 1}
    still_awaited = {code: tuple(times) for code, times in awaited.items() if times}
    return replace(record, heard=heard, awaited=still_awaited, excused=excused)


def _awaiting_reading(
    record: GpuRecord, signal: HardwareEvent, context: HealthContext
) -> GpuRecord:
    if signal.code not in context.rules.excusing_events:
        return record
    new = [context.now - signal.seconds_ago] * min(signal.count, MAX_AWAITED)
    times = (*record.awaited.get(signal.code, ()), *new)[-MAX_AWAITED:]
    return replace(record, awaited={**record.awaited, signal.code: times})


def _found(probes: Probes) -> dict[str, str]:
    return {code: detail for code, detail in probes.items() if detail is not None}


def _note_findings(
    record: GpuRecord, probes: Probes, host_wide: Collection[str], context: HealthContext
) -> GpuRecord:
    bad_polls = {}
    for code, detail in _found(probes).items():
        rule = context.rules[code]
        bad_polls[code] = min(record.bad_polls.get(code, 0) + 1, rule.polls)
        # A GPU under suspicion stays in service for a few polls, but is not put into it.
        is_certain = bad_polls[code] == rule.polls or (rule.withdraws and not record.in_service)
        if is_certain or record.has(code):
            caused_by = HOST if code in host_wide else None
            entry = replace(new_entry(rule, detail, context), polled=True, caused_by=caused_by)
            record = add_entry(record, entry, context)
    return replace(record, bad_polls=bad_polls)


def _note_unwatched(
    record: GpuRecord, problem: Problem, is_host_wide: bool, context: HealthContext
) -> GpuRecord:
    """Returns the record of a GPU that could not be watched in this poll.

    One reason of its own stands at a time, and one of the host's. An outage of the host leaves the
    GPU's own passing faults and their holds as they are. Nothing else heals unseen.
    """
    rule = replace(context.rules[problem.id], withdrawal=Withdrawal.WHILE_SEEN)
    entry = replace(new_entry(rule, problem.seen, context), polled=True, fix=problem.fix)
    # A GPU does not answer while it is being reset along with a peer.
    passing = (each for each in record.entries if each.withdrawal is Withdrawal.WHILE_SEEN)
    peer = next((each.caused_by for each in passing if each.caused_by not in (None, HOST)), None)
    has_it_too = any(each.key == entry.key and not each.caused_by for each in record.entries)
    if not (is_host_wide and has_it_too):
        record = add_entry(
            record, replace(entry, caused_by=HOST if is_host_wide else peer), context
        )
    entries = []
    for each in record.entries:
        if is_host_wide and each.withdrawal is Withdrawal.WHILE_SEEN and not each.is_host_wide:
            entries.append(each)
        elif not each.is_unwatched or each.code == problem.id:
            # A GPU that has failed by itself must not keep the host's outage from ending.
            caused_by = None if each.is_host_wide and not is_host_wide else each.caused_by
            entries.append(replace(each, clean_since=None, caused_by=caused_by))
    return replace(record, entries=tuple(entries))


def _awaiting_reset(record: GpuRecord) -> GpuRecord:
    entries = tuple(replace(entry, awaits_reset=True) for entry in record.entries)
    return replace(record, entries=entries)


def _accept_reset(record: GpuRecord, probes: Probes, context: HealthContext) -> GpuRecord:
    """It takes two clean polls, since the first may have begun before the driver asked."""
    quiet = [
        entry
        for entry in record.entries
        if entry.awaits_reset
        and entry.clean_since is not None
        and context.rule_for(entry).withdrawal is Withdrawal.UNTIL_PROOF
    ]
    witnesses = (entry.code for entry in quiet if context.rule_for(entry).proves_reset)
    if not any(probes.get(code, "") is None for code in witnesses):
        return record
    entries = tuple(
        replace(entry, proof=entry.proof or WAS_RESET) if entry in quiet else entry
        for entry in record.entries
    )
    return replace(record, entries=entries)


def _close_what_has_ended(record: GpuRecord, probes: Probes, context: HealthContext) -> GpuRecord:
    unread = [entry.code for entry in record.entries if not _is_gone(entry, probes)]
    actions = {context.rules[code].action for code in (*_found(probes), *unread)}
    is_sound = not actions & {Action.RESET, Action.REBOOT}
    entries = []
    for entry in record.entries:
        if not _is_gone(entry, probes):
            entries.append(replace(entry, clean_since=None))
            continue
        rule = context.rule_for(entry)
        clean_since = context.now if entry.clean_since is None else entry.clean_since
        if entry.proof:
            has_ended = is_sound or rule.action is Action.NONE
        else:
            is_held = context.now - clean_since < hold_seconds(record, entry, context)
            has_ended = rule.withdrawal is Withdrawal.WHILE_SEEN and not is_held
        if rule.withdraws and not has_ended:
            entries.append(replace(entry, clean_since=clean_since))
    return replace(record, entries=tuple(entries))


def _is_gone(entry: ActiveFault, probes: Probes) -> bool:
    """A reading that could not be taken shows nothing, unless there is other proof."""
    if entry.code in probes:
        return probes[entry.code] is None
    return bool(entry.proof) or not entry.polled or entry.fix is not None
