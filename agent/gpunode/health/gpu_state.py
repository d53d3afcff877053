"""Pure functions that update one GPU's record after a poll, an event, a reboot or a release."""

from collections.abc import Collection
from dataclasses import replace

from gpunode.health import readings, recovery
from gpunode.health.ledger import HOST, ActiveFault, GpuRecord
from gpunode.health.readings import Probes
from gpunode.health.rules import ALLOCATE_FAILED, FLAPPING, HealthContext, family_of
from gpunode.model import Action, Gpu, GpuTopology, HardwareEvent, Problem, Rule, Withdrawal

# An outage counts towards the recovery delay and towards flapping for this long.
OUTAGE_WINDOW_SECONDS = 24 * 3600
MAX_FAULTS = 64
MAX_COUNTED_CODES = 64


def apply_poll(
    record: GpuRecord,
    gpu: Gpu,
    check_links: bool,
    context: HealthContext,
    host_wide: Collection[str],
) -> GpuRecord:
    """Returns the record after one poll.

    If the poll could not read the GPU, `gpu.fault` says why. `host_wide` has the codes in this poll
    that are the host's fault and not the GPU's.
    """
    record, probes = readings.evaluate_readings(record, gpu, check_links, context)
    record = _add_reading_faults(record, probes, host_wide, context)
    if any(context.rules[code].proves_reset for code in readings.bad_readings(probes)):
        record = recovery.expect_reset(record)
    if gpu.fault:
        return _add_unwatched_fault(record, gpu.fault, gpu.fault.id in host_wide, context)
    record = recovery.detect_reset(record, probes, context)
    record = recovery.remove_ended_faults(record, probes, context)
    return replace(record, in_service=record.in_service or not is_withdrawn(record, context))


def apply_event(record: GpuRecord, event: HardwareEvent, context: HealthContext) -> GpuRecord:
    """Returns the record after an event. A harmless event is only counted, and ends no fault."""
    code = counted_code(record, event, context)
    if not event.caused_by:
        counts = {**record.event_counts, code: record.event_counts.get(code, 0) + event.count}
        recent = {**record.recent_events, code: readings.EXCUSED_POLLS}
        record = replace(record, event_counts=counts, recent_events=recent)
        record = readings.remember_event(record, event, context)
    if not (rule := context.rules[code]).withdraws:
        return record
    # Once a GPU has MAX_FAULTS faults, a partition's fault is applied to the whole GPU.
    instance = event.instance if len(record.faults) < MAX_FAULTS else None
    fault = new_fault(rule, event.detail, context, event.seconds_ago)
    fault = replace(fault, instance=instance, caused_by=event.caused_by)
    record = _add_fault(record, fault, context)
    return recovery.expect_reset(record) if rule.proves_reset else record


def apply_switch_event(
    record: GpuRecord, event: HardwareEvent, context: HealthContext
) -> GpuRecord:
    """Returns a switch's record with a warning, which stays until a reboot or a release."""
    if len(record.faults) >= MAX_FAULTS:
        return record
    fault = new_fault(context.rules[event.code], event.detail, context, event.seconds_ago)
    return _add_fault(replace(record, is_switch=True), fault, context)


def apply_new_partitions(
    record: GpuRecord, before: GpuTopology
) -> tuple[GpuRecord, list[ActiveFault]]:
    """Widens the faults of changed instances to the whole GPU. Returns the record and those faults.

    An instance's number says nothing about which memory and engines it has, and the next layout
    reuses the numbers. So a fault is confined to an instance only while that instance is unchanged.
    """

    def partitions(topology: GpuTopology, instance: int | None) -> object:
        return {partition.id: partition.traits for partition in topology.partitions_of(instance)}

    def progress(fault: ActiveFault) -> tuple[bool, bool]:
        return fault.proof is not None, fault.awaits_reset

    widened = [
        fault
        for fault in record.faults
        if partitions(before, fault.instance) != partitions(record.topology, fault.instance)
    ]
    if not widened:
        return record, []
    faults: dict[tuple[str, int | None], ActiveFault] = {}
    for old in record.faults:
        fault = replace(old, instance=None) if old in widened else old
        # When two faults become one, the one that is further from ending is kept.
        faults[fault.key] = min(faults.get(fault.key, fault), fault, key=progress)
    return replace(record, faults=tuple(faults.values())), widened


def apply_reboot(record: GpuRecord, context: HealthContext) -> GpuRecord:
    """Returns the record without its transient faults, and with proof on those a reboot fixes."""
    proofs = {Withdrawal.UNTIL_PROOF: recovery.PROOF_REBOOT, Withdrawal.UNTIL_RELEASE: None}
    faults = tuple(
        replace(fault, proof=fault.proof or proofs[withdrawal], clean_since=None)
        for fault in record.faults
        if (withdrawal := context.rule_for(fault).withdrawal) in proofs
    )
    record = replace(record, faults=faults, identified=False, in_service=False, bad_polls={})
    return replace(
        record, recent_events={}, unmatched_events={}, excused={}, outages=(), admission_failures=()
    )


def apply_release(record: GpuRecord, context: HealthContext) -> GpuRecord:
    """Returns the record after a user's release, which is proof for all of its faults.

    Permanent wear and degraded links are waived. Anything else that the next poll finds stays.
    """
    permanent = [
        fault.code
        for fault in record.faults
        if fault.polled and context.rule_for(fault).action is Action.REPLACE
    ]
    degraded_links = [fault.code for fault in record.faults if fault.code in record.baseline]
    return replace(
        record,
        faults=tuple(replace(fault, proof=recovery.PROOF_RELEASE) for fault in record.faults),
        waived=tuple(sorted({*record.waived, *permanent, *degraded_links})),
        baseline={},
        outages=(),
        admission_failures=(),
    )


def restart_recovery_delays(record: GpuRecord) -> GpuRecord:
    """Returns the record after a gap in polling, which does not count towards a recovery delay."""
    faults = tuple(replace(fault, clean_since=None) for fault in record.faults)
    return replace(record, faults=faults)


def counted_code(record: GpuRecord, event: HardwareEvent, context: HealthContext) -> str:
    """Returns the code that the event is counted under.

    Once a GPU has MAX_COUNTED_CODES, a code that has no rule is counted under its family's code.
    """
    code = event.code
    has_room = code in record.event_counts or len(record.event_counts) < MAX_COUNTED_CODES
    return code if has_room or code in context.rules.table else family_of(code)


def new_fault(
    rule: Rule, detail: str, context: HealthContext, seconds_ago: float = 0
) -> ActiveFault:
    since = context.wall_time - seconds_ago
    return ActiveFault(
        rule.code, detail, since, rule.action, rule.withdrawal, by_override=rule.is_overridden
    )


def is_withdrawn(record: GpuRecord, context: HealthContext) -> bool:
    return any(context.rule_for(fault).withdraws for fault in record.faults)


def _add_fault(record: GpuRecord, fault: ActiveFault, context: HealthContext) -> GpuRecord:
    """Returns the record with the fault. A repeat cancels its proof and restarts its delay."""
    for position, old in enumerate(record.faults):
        if old.key == fault.key:
            # A transient reading is described as it is at present. Any other fault keeps its first
            # detail, which is the cause.
            is_transient = fault.withdrawal in (Withdrawal.NEVER, Withdrawal.WHILE_SEEN)
            detail = fault.detail if fault.polled and is_transient else old.detail or fault.detail
            # The GPU's own fault stays its own, even if a peer or the host causes the same symptom.
            caused_by = old.caused_by and fault.caused_by
            fault = replace(fault, since=old.since, detail=detail, caused_by=caused_by)
            faults = (*record.faults[:position], fault, *record.faults[position + 1 :])
            return replace(record, faults=faults)
    is_outage = fault.withdrawal is Withdrawal.WHILE_SEEN and _was_working(record, context)
    record = replace(record, faults=(*record.faults, fault))
    if not is_outage or fault.caused_by:
        return record
    if fault.code == ALLOCATE_FAILED:
        return replace(record, admission_failures=_append_now(record.admission_failures, context))
    return _count_outage(record, context)


def _was_working(record: GpuRecord, context: HealthContext) -> bool:
    """Returns whether the GPU was in service, or only recovering from an outage of the host."""
    return record.in_service and not any(
        context.rule_for(fault).withdraws
        and not (fault.is_host_wide and fault.clean_since is not None)
        for fault in record.faults
    )


def _append_now(times: tuple[float, ...], context: HealthContext) -> tuple[float, ...]:
    """Returns the times that are within the outage window, followed by the present time."""
    return (*(at for at in times if 0 <= context.now - at < OUTAGE_WINDOW_SECONDS), context.now)


def _count_outage(record: GpuRecord, context: HealthContext) -> GpuRecord:
    """Returns the record with one more outage, or with the flapping fault if that is too many."""
    record = replace(record, outages=_append_now(record.outages, context))
    if len(record.outages) <= recovery.MAX_OUTAGES:
        return record
    detail = f"{len(record.outages)} times in {OUTAGE_WINDOW_SECONDS // 3600} hours"
    flapping = new_fault(context.rules[FLAPPING], detail, context)
    return replace(_add_fault(record, flapping, context), outages=())


def _add_reading_faults(
    record: GpuRecord, probes: Probes, host_wide: Collection[str], context: HealthContext
) -> GpuRecord:
    """Returns the record with a fault for each reading that has been bad for enough polls."""
    bad_polls = {}
    for code, detail in readings.bad_readings(probes).items():
        rule = context.rules[code]
        bad_polls[code] = min(record.bad_polls.get(code, 0) + 1, rule.polls)
        # An unconfirmed reading does not withdraw a GPU, but does keep it from entering service.
        is_certain = bad_polls[code] == rule.polls or (rule.withdraws and not record.in_service)
        if is_certain or record.has_fault(code):
            caused_by = HOST if code in host_wide else None
            fault = replace(new_fault(rule, detail, context), polled=True, caused_by=caused_by)
            record = _add_fault(record, fault, context)
    return replace(record, bad_polls=bad_polls)


def _add_unwatched_fault(
    record: GpuRecord, problem: Problem, is_host_wide: bool, context: HealthContext
) -> GpuRecord:
    """Returns the record of a GPU that could not be watched in this poll.

    The record keeps at most one such reason of the GPU's own, and one of the host's. An outage of
    the host leaves the GPU's own transient faults and their recovery delays as they are. Every
    other recovery delay starts again, so that no fault ends while the GPU is not watched.
    """
    rule = replace(context.rules[problem.id], withdrawal=Withdrawal.WHILE_SEEN)
    added = replace(new_fault(rule, problem.seen, context), polled=True, fix=problem.fix)
    # A GPU does not answer while it is being reset along with a peer, so the peer is the cause.
    causes = (
        fault.caused_by for fault in record.faults if fault.withdrawal is Withdrawal.WHILE_SEEN
    )
    peer = next((cause for cause in causes if cause not in (None, HOST)), None)
    has_own_fault = any(fault.key == added.key and not fault.caused_by for fault in record.faults)
    if not (is_host_wide and has_own_fault):
        added = replace(added, caused_by=HOST if is_host_wide else peer)
        record = _add_fault(record, added, context)
    faults = []
    for fault in record.faults:
        if is_host_wide and fault.withdrawal is Withdrawal.WHILE_SEEN and not fault.is_host_wide:
            faults.append(fault)
        elif not fault.is_unwatched or fault.code == problem.id:
            # A GPU that has failed by itself must not keep the host's outage from ending.
            caused_by = None if fault.is_host_wide and not is_host_wide else fault.caused_by
            faults.append(replace(fault, clean_since=None, caused_by=caused_by))
    return replace(record, faults=tuple(faults))
