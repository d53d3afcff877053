"""Decides when an active fault ends.

A transient fault (Withdrawal.WHILE_SEEN) ends once the GPU has read clean for the recovery delay.
Any other fault that withdraws a GPU needs proof of a repair: a reset, a reboot or a release.
"""

from dataclasses import replace

from gpunode.health.ledger import ActiveFault, GpuRecord
from gpunode.health.readings import Probes, bad_readings
from gpunode.health.rules import ALLOCATE_FAILED, HealthContext
from gpunode.model import Action, Withdrawal

# Each relapse multiplies the recovery delay by this.
DELAY_FACTOR = 4
# A GPU recovers from its first outage and from two relapses. After the next one it is flapping.
MAX_OUTAGES = 3
# The agent's own failures never count as flapping, so their delay grows further, to about an hour.
MAX_ADMISSION_RELAPSES = 4

# The values of `ActiveFault.proof`.
PROOF_REBOOT = "the host was rebooted"
PROOF_RESET = "the driver no longer asks for a reset"
PROOF_RELEASE = "an operator released it"


def recovery_delay_seconds(record: GpuRecord, fault: ActiveFault, context: HealthContext) -> float:
    """Returns how long a GPU must read clean before a transient fault ends.

    The delay is zero until the GPU has first been Healthy in this boot, so that kubelet can readmit
    its pods.
    """
    if fault.caused_by:
        relapses = 0
    elif fault.code == ALLOCATE_FAILED:
        relapses = min(len(record.admission_failures[1:]), MAX_ADMISSION_RELAPSES)
    else:
        relapses = min(len(record.outages[1:]), MAX_OUTAGES - 1)
    return context.config.hold_seconds * int(DELAY_FACTOR**relapses) if record.in_service else 0


def expect_reset(record: GpuRecord) -> GpuRecord:
    """Returns the record after the driver has asked for a reset, which will fix its faults."""
    faults = tuple(replace(fault, awaits_reset=True) for fault in record.faults)
    return replace(record, faults=faults)


def detect_reset(record: GpuRecord, probes: Probes, context: HealthContext) -> GpuRecord:
    """Returns the record with proof on the faults that awaited a reset, if there has been one.

    That takes two clean polls, because the first may have begun before the driver asked for it.
    """
    waiting = [
        fault
        for fault in record.faults
        if fault.awaits_reset
        and fault.clean_since is not None
        and context.rule_for(fault).withdrawal is Withdrawal.UNTIL_PROOF
    ]
    reset_requests = (fault.code for fault in waiting if context.rule_for(fault).proves_reset)
    if not any(probes.get(code, "") is None for code in reset_requests):
        return record
    faults = tuple(
        replace(fault, proof=fault.proof or PROOF_RESET) if fault in waiting else fault
        for fault in record.faults
    )
    return replace(record, faults=faults)


def remove_ended_faults(record: GpuRecord, probes: Probes, context: HealthContext) -> GpuRecord:
    """Returns the record without the faults that end in this poll, and `clean_since` updated."""
    still_present = [fault.code for fault in record.faults if not _reads_clean(fault, probes)]
    actions = {context.rules[code].action for code in (*bad_readings(probes), *still_present)}
    needs_reset = bool(actions & {Action.RESET, Action.REBOOT})
    faults = []
    for fault in record.faults:
        if not _reads_clean(fault, probes):
            faults.append(replace(fault, clean_since=None))
            continue
        rule = context.rule_for(fault)
        clean_since = context.now if fault.clean_since is None else fault.clean_since
        if fault.proof:
            has_ended = not needs_reset or rule.action is Action.NONE
        else:
            is_delayed = context.now - clean_since < recovery_delay_seconds(record, fault, context)
            has_ended = rule.withdrawal is Withdrawal.WHILE_SEEN and not is_delayed
        if rule.withdraws and not has_ended:
            faults.append(replace(fault, clean_since=clean_since))
    return replace(record, faults=tuple(faults))


def _reads_clean(fault: ActiveFault, probes: Probes) -> bool:
    """Returns whether this poll shows no sign of the fault.

    A reading that could not be taken is not a clean one, unless the fault has other proof.
    """
    if fault.code in probes:
        return probes[fault.code] is None
    return bool(fault.proof) or not fault.polled or fault.fix is not None
