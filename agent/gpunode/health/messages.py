"""The wording of verdicts, which `status`, `explain`, `events` and Kubernetes all share."""

from gpunode.health.ledger import ActiveFault, GpuRecord
from gpunode.health.recovery import recovery_delay_seconds
from gpunode.health.rules import HealthContext
from gpunode.model import (
    Action,
    Blame,
    DriverState,
    Inventory,
    Problem,
    ProblemId,
    Rule,
    Severity,
    Withdrawal,
    problem_ids,
)


def gpu_name(record: GpuRecord) -> str:
    """Returns how a message refers to the record's GPU, slot or switch."""
    if record.id is None:
        return f"the {'switch' if record.is_switch else 'GPU'} at {record.pci_address}"
    return f"GPU {record.index} at {record.pci_address}" if record.pci_address else record.id


def describe(rule: Rule, detail: str) -> str:
    """Returns the rule's meaning, followed by the detail if there is one."""
    return f"{rule.meaning}: {detail}" if detail else rule.meaning


def next_step(rule: Rule, record: GpuRecord | None, context: HealthContext) -> str:
    """Returns what the user should do: the rule's advice, then the steps of its action."""
    gpu = (record and (record.pci_address or record.id)) or "GPU"
    release = f"`gpunode release {gpu} --reason ...`"
    reset = context.reset_commands.get(record.vendor) if record else None
    if rule.withdrawal is Withdrawal.WHILE_SEEN:
        fixes = {Action.RESET: "reset the GPU", Action.REBOOT: "drain the node and reboot"}
        step = "The GPU returns to service by itself once this has ended."
        step += f" If it persists, {fixes[rule.action]}." if rule.action in fixes else ""
    elif rule.action is Action.RESET:
        step = "Drain the node and reboot."
        if reset:
            step += " Alternatively, once the GPU is idle, run "
            step += f"`gpunode pause`, `{reset}{gpu}`, `gpunode resume`"
            step += f", {release}." if rule.withdraws else "."
    elif rule.action is Action.REPLACE:
        step = "Have the GPU replaced. `gpunode bundle` collects the evidence for the vendor."
        step += f" To keep using it, run {release}." if rule.withdraws else ""
    elif rule.action is Action.NONE and rule.withdraws:
        step = f"Run {release} to return the GPU to service."
    else:
        steps = {
            Action.REBOOT: "Drain the node and reboot.",
            Action.RESTART_JOB: "Restart the job.",
        }
        step = steps.get(rule.action, "")
    return f"{rule.advice} {step}".strip() or "No action is needed."


def fault_problem(fault: ActiveFault, record: GpuRecord, context: HealthContext) -> Problem:
    """Returns the problem that is shown for an active fault."""
    rule, name = context.rule_for(fault), gpu_name(record)
    if rule.withdrawal is Withdrawal.WHILE_SEEN and fault.clean_since is not None:
        seen = f"{'all GPUs' if fault.is_host_wide else name}: {fault.code} is no longer seen"
        delay = recovery_delay_seconds(record, fault, context)
        fix = f"Wait. A GPU returns to service after {delay:g} s without the fault."
        return Problem(problem_ids.GPU_RECOVERING, Severity.FAULT, seen, fix)
    if fault.fix is not None:
        return Problem(ProblemId(fault.code), Severity.FAULT, fault.detail, fault.fix)
    name += "" if fault.instance is None else f", instance {fault.instance}"
    fix = next_step(rule, record, context)
    if record.is_switch:
        fix += f" This warning stays until a reboot or `gpunode release {record.key} --reason ...`."
    if fault.proof:
        fix = f"The GPU returns to service once a poll finds no need for a reset ({fault.proof})."
    # A user's own decision is only a warning, although it withdraws the GPU.
    is_fault = rule.withdraws and rule.blame is not Blame.OPERATOR
    severity = Severity.FAULT if is_fault else Severity.WARNING
    return Problem(ProblemId(fault.code), severity, f"{name}: {describe(rule, fault.detail)}", fix)


def absence_problem(record: GpuRecord, inventory: Inventory) -> Problem:
    """Returns the problem that explains why an expected GPU is not in the inventory."""
    if inventory.driver.state in (DriverState.READY, DriverState.NO_HARDWARE):
        serial = f" (serial number {record.serial})" if record.serial else ""
        seen = f"the driver no longer shows {gpu_name(record)}{serial}"
        fix = (
            "Read `journalctl -k`, then drain the node and reboot. If the GPU was removed on "
            f"purpose, run `gpunode release {record.id} --reason ...`."
        )
        return Problem(problem_ids.GPU_MISSING, Severity.FAULT, seen, fix)
    for problem in inventory.problems:
        if problem.severity is Severity.FAULT:
            return problem
    seen = "the GPUs are withdrawn until the driver has started again"
    fix = "Wait. The GPUs return to service by themselves."
    return Problem(problem_ids.GPU_UNWATCHED, Severity.FAULT, seen, fix)
