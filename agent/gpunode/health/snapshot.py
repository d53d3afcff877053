"""Pure functions that build the snapshot from the ledger and the latest inventories."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from gpunode.health import identity, messages
from gpunode.health.ledger import GpuRecord, Ledger
from gpunode.health.rules import HealthContext
from gpunode.model import (
    Action,
    Blame,
    DriverState,
    Gpu,
    Inventory,
    PauseState,
    Problem,
    Severity,
    Snapshot,
    Verdict,
    Withdrawal,
    problem_ids,
)
from gpunode.util.text import counted, timestamp


def build_snapshot(
    ledger: Ledger,
    inventories: Sequence[Inventory],
    unpolled_vendors: Collection[str],
    context: HealthContext,
) -> Snapshot:
    """Returns a snapshot with every GPU and its verdicts, but no resources or labels yet.

    A vendor lists no GPU before its first poll, so that kubelet's first list is accurate.
    """
    evaluated = [
        inventory if inventory.vendor in unpolled_vendors else _evaluate(inventory, ledger, context)
        for inventory in inventories
    ]
    snapshot = Snapshot(
        _present_vendors(evaluated),
        maintenance=ledger.maintenance,
        history=ledger.history,
        expected_gpus=context.config.expected_gpus,
    )
    snapshot = replace(snapshot, problems=tuple(_host_problems(snapshot)))
    host_failed = any(problem.severity is Severity.FAULT for problem in snapshot.hardware_problems)
    if context.config.withdraw_all and (host_failed or any(gpu.fault for gpu in snapshot.gpus)):
        return withdraw_together(snapshot, "health.withdraw_all is set")
    return snapshot


def verdicts_of(record: GpuRecord, context: HealthContext) -> list[Verdict]:
    """Returns a verdict for each of the record's active faults."""
    return [
        Verdict(
            messages.fault_problem(fault, record, context),
            rule.blame,
            rule.action,
            rule.withdrawal,
            fault.since,
            fault.instance,
        )
        for fault in record.faults
        for rule in [context.rule_for(fault)]
    ]


def gpu_from_record(record: GpuRecord) -> Gpu:
    """Returns a GPU that the driver does not list, as the ledger remembers it."""
    return Gpu(
        record.key,
        record.index,
        record.pci_address,
        record.product,
        record.serial,
        record.memory_bytes,
        record.numa_node,
    )


def with_verdicts(gpu: Gpu, verdicts: Sequence[Verdict]) -> Gpu:
    """Returns the GPU with the verdicts, most severe first. The first to withdraw is its fault."""

    def severity(verdict: Verdict) -> tuple[int, bool, int]:
        duration = list(Withdrawal).index(verdict.withdrawal)
        is_current = verdict.problem.id != problem_ids.GPU_RECOVERING
        return duration, is_current, list(Action).index(verdict.action)

    ordered = tuple(sorted(verdicts, key=severity, reverse=True))
    fault = next((verdict.problem for verdict in ordered if verdict.withdraws), None)
    return replace(gpu, verdicts=ordered, fault=fault)


def withdraw_together(snapshot: Snapshot, cause: str) -> Snapshot:
    """Returns the snapshot with every GPU withdrawn. `cause` names the setting that asks for it."""
    seen = f"the other GPUs are withdrawn too, since {cause}"
    fix = "They return to service once the fault has ended."
    problem = Problem(problem_ids.GPU_WITHDRAWN_TOGETHER, Severity.WARNING, seen, fix)
    added = _transient_verdict(problem, Blame.OPERATOR)

    def withdraw(gpu: Gpu) -> Gpu:
        if any(verdict.withdraws and verdict.instance is None for verdict in gpu.verdicts):
            return gpu
        return with_verdicts(gpu, [*gpu.verdicts, added])

    inventories = tuple(
        replace(inventory, gpus=tuple(map(withdraw, inventory.gpus)))
        for inventory in snapshot.inventories
    )
    return replace(snapshot, inventories=inventories)


def _present_vendors(inventories: Sequence[Inventory]) -> tuple[Inventory, ...]:
    """Returns the inventories of the vendors with a GPU on this host, or else the first one."""
    idle_states = (DriverState.STARTING, DriverState.NO_HARDWARE, DriverState.PAUSED)
    first = inventories[0]
    present = tuple(
        inventory
        for inventory in inventories
        if inventory.gpus
        or inventory.driver.state not in idle_states
        or (inventory.pci_devices if inventory is first else inventory.host_pci_devices)
    )
    return present or (first,)


def _evaluate(inventory: Inventory, ledger: Ledger, context: HealthContext) -> Inventory:
    """Returns the inventory with every expected GPU, present or not, and with their verdicts."""
    present = {gpu.id: gpu for gpu in inventory.gpus}
    used_addresses = {gpu.pci_address for gpu in inventory.gpus}
    gpus = []
    for record in identity.listed_records(ledger.records, inventory.vendor):
        gpu = present.get(record.key) or replace(
            gpu_from_record(record), fault=messages.absence_problem(record, inventory)
        )
        verdicts = verdicts_of(record, context)
        if ledger.maintenance:
            # Transient faults are hidden during a pause. The first poll after it checks them again.
            verdicts = [
                *(kept for kept in verdicts if kept.withdrawal is not Withdrawal.WHILE_SEEN),
                _transient_verdict(_pause_problem(ledger.maintenance), Blame.OPERATOR),
            ]
        elif gpu.fault and all(verdict.problem != gpu.fault for verdict in verdicts):
            # A GPU that cannot be watched is withdrawn even if the ledger does not say so yet.
            verdicts.append(_transient_verdict(gpu.fault, context.rules[gpu.fault.id].blame))
        known_address = None if record.pci_address in used_addresses else record.pci_address
        # Pools select GPUs by these fields, so a failed reading must not change them.
        gpu = replace(
            gpu,
            product=record.product,
            pci_address=gpu.pci_address or known_address,
            serial=record.serial,
            numa_node=record.numa_node,
            memory_bytes=record.memory_bytes,
            topology=record.topology,
            event_counts=record.event_counts,
        )
        gpus.append(with_verdicts(gpu, verdicts))
    ignored = {device.address for device in inventory.pci_devices if device.is_ignored}
    slot_problems = [
        messages.fault_problem(fault, record, context)
        for record in ledger.records
        if record.vendor == inventory.vendor and record.id is None
        if record.pci_address not in ignored
        for fault in record.faults
    ]
    return replace(
        inventory,
        gpus=tuple(sorted(gpus, key=lambda gpu: gpu.index)),
        problems=(*inventory.problems, *slot_problems),
    )


def _host_problems(snapshot: Snapshot) -> Iterator[Problem]:
    if snapshot.maintenance:
        yield _pause_problem(snapshot.maintenance)
    found, expected = len(snapshot.gpus), snapshot.expected_gpus
    if snapshot.is_authoritative and found < expected:
        seen = f"the host has {counted(found, 'GPU')}, and should have {expected}"
        fix = "Look for the others with `gpunode doctor`, or correct health.expected_gpus."
        yield Problem(problem_ids.GPU_TOO_FEW, Severity.FAULT, seen, fix)


def _pause_problem(maintenance: PauseState) -> Problem:
    seen = f"paused for maintenance until {timestamp(maintenance.until)}: {maintenance.reason}"
    fix = "Run `gpunode resume` to end the pause sooner."
    return Problem(problem_ids.AGENT_PAUSED, Severity.WARNING, seen, fix)


def _transient_verdict(problem: Problem, blame: Blame) -> Verdict:
    return Verdict(problem, blame, Action.NONE, Withdrawal.WHILE_SEEN)
