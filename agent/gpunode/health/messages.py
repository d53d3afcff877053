"""How a verdict is put. `status`, `explain`, `events` and Kubernetes all get these words."""

from gpunode.health.context import HealthContext
from gpunode.health.gpu_state import hold_seconds
from gpunode.health.ledger import ActiveFault, GpuRecord
from gpunode.health.rules import RECOVERING
from gpunode.model import Action, Blame, Problem, ProblemId, Rule, Severity, Withdrawal


def name(record: GpuRecord) -> str:
    if record.id is None:
        return f"the {'switch' if record.is_switch else 'GPU'} at {record.pci_address}"
    return f"GPU {record.index} at {record.pci_address}" if record.pci_address else record.id


def account(rule: Rule, detail: str) -> str:
    return f"{rule.meaning}: {detail}" if detail else rule.meaning


def next_step(rule: Rule, record: GpuRecord | None, context: HealthContext) -> str:
    gpu = (record and (record.pci_address or record.id)) or "GPU"
    release = f"`gpunode release {gpu} --reason ...`"
    reset = context.reset_commands.get(record.vendor) if record else None
    if rule.withdrawal is Withdrawal.WHILE_SEEN:
        cures = {Action.RESET: "reset the GPU", Action.REBOOT: "drain the node and reboot"}
        step = "It returns by itself once this has passed."
        step += f" If it stays, {cures[rule.action]}." if rule.action in cures else ""
    elif rule.action is Action.RESET:
        step = "Drain the node and reboot."
        if reset:
            step += f" Or, once the GPU is idle: `gpunode pause`, `{reset}{gpu}`, `gpunode resume`"
            step += f", {release}." if rule.withdraws else "."
    elif rule.action is Action.REPLACE:
        step = "Have the GPU replaced; `gpunode bundle` gathers the evidence."
        step += f" {release} keeps it in use." if rule.withdraws else ""
    elif rule.action is Action.NONE and rule.withdraws:
        step = f"{release} returns it."
    else:
        steps = {
            Action.REBOOT: "Drain the node and reboot.",
            Action.RESTART_JOB: "Restart the job.",
        }
        step = steps.get(rule.action, "")
    return f"{rule.advice} {step}".strip() or "Nothing needs doing."


def problem(entry: ActiveFault, record: GpuRecord, context: HealthContext) -> Problem:
    rule = context.rule_for(entry)
    if rule.withdrawal is Withdrawal.WHILE_SEEN and entry.clean_since is not None:
        seen = f"{'all GPUs' if entry.is_host_wide else name(record)}: {entry.code} has passed"
        fix = f"It returns after {hold_seconds(record, entry, context):g} s without a relapse."
        return Problem(RECOVERING, Severity.FAULT, seen, fix)
    if entry.fix is not None:
        return Problem(ProblemId(entry.code), Severity.FAULT, entry.detail, entry.fix)
    place = name(record) + ("" if entry.instance is None else f", instance {entry.instance}")
    fix = next_step(rule, record, context)
    if record.is_switch:
        fix += f" This stays until a reboot, or `gpunode release {record.key} --reason ...`."
    if entry.proof:
        fix = f"It returns with the first poll that finds no need for a reset ({entry.proof})."
    # What an operator has chosen is no fault, though it costs capacity.
    is_fault = rule.withdraws and rule.blame is not Blame.OPERATOR
    seen = f"{place}: {account(rule, entry.detail)}"
    return Problem(
        ProblemId(entry.code), Severity.FAULT if is_fault else Severity.WARNING, seen, fix
    )
