"""A pure function from the ledger and the latest observations to the snapshot."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from gpunode.health import identity, messages
from gpunode.health.context import HealthContext
from gpunode.health.ledger import GpuRecord, Ledger
from gpunode.health.rules import RECOVERING
from gpunode.health.transitions import why_unseen
from gpunode.model import (
    Action,
    Blame,
    DriverState,
    Gpu,
    Inventory,
    Maintenance,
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
    observed: Sequence[Inventory],
    unheard_from: Collection[str],
    context: HealthContext,
) -> Snapshot:
    """A vendor lists nothing before its source's first answer, so that the first list is true."""
    inventories = tuple(
        each if each.vendor in unheard_from else _judged(each, ledger, context) for each in observed
    )
    snapshot = Snapshot(
        _of_this_host(inventories), maintenance=ledger.maintenance, history=ledger.history
    )
    snapshot = replace(snapshot, expected_gpus=context.config.expected_gpus)
    snapshot = replace(snapshot, problems=tuple(_host_problems(snapshot)))
    is_short = any(each.severity is Severity.FAULT for each in snapshot.hardware_problems)
    if context.config.withdraw_all and (is_short or any(gpu.fault for gpu in snapshot.gpus)):
        return withdraw_together(snapshot, "health.withdraw_all is set")
    return snapshot


def verdicts_of(record: GpuRecord, context: HealthContext) -> list[Verdict]:
    return [
        Verdict(
            messages.problem(entry, record, context),
            rule.blame,
            rule.action,
            rule.withdrawal,
            entry.since,
            entry.instance,
        )
        for entry in record.entries
        for rule in [context.rule_for(entry)]
    ]


def remembered(record: GpuRecord) -> Gpu:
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
    def gravity(verdict: Verdict) -> tuple[int, bool, int]:
        length = list(Withdrawal).index(verdict.withdrawal)
        return length, verdict.problem.id != RECOVERING, list(Action).index(verdict.action)

    ordered = tuple(sorted(verdicts, key=gravity, reverse=True))
    fault = next((verdict.problem for verdict in ordered if verdict.withdraws), None)
    return replace(gpu, verdicts=ordered, fault=fault)


def _of_this_host(inventories: Sequence[Inventory]) -> tuple[Inventory, ...]:
    """A vendor with no GPU here is left out. The first speaks for a host that has none at all."""
    silent = (DriverState.STARTING, DriverState.NO_HARDWARE, DriverState.PAUSED)
    first = inventories[0]
    present = tuple(
        each
        for each in inventories
        if each.gpus
        or each.driver.state not in silent
        or (each.pci_devices if each is first else each.host_pci_devices)
    )
    return present or (first,)


def _judged(observed: Inventory, ledger: Ledger, context: HealthContext) -> Inventory:
    records = [record for record in ledger.records if record.vendor == observed.vendor]
    seen = {gpu.id: gpu for gpu in observed.gpus}
    taken = {gpu.pci_address for gpu in observed.gpus}
    gpus = []
    for record in filter(identity.is_listed, records):
        gpu = seen.get(record.key) or replace(
            remembered(record), fault=why_unseen(record, observed)
        )
        verdicts = verdicts_of(record, context)
        if ledger.maintenance:
            # Why it could not be watched before is beside the point, and will be seen afresh.
            lasting = [each for each in verdicts if each.withdrawal is not Withdrawal.WHILE_SEEN]
            verdicts = [*lasting, _passing(_paused(ledger.maintenance), Blame.OPERATOR)]
        elif gpu.fault and all(each.problem != gpu.fault for each in verdicts):
            # The first promise does not wait for the ledger to catch up.
            verdicts.append(_passing(gpu.fault, context.rules[gpu.fault.id].blame))
        gpu = replace(
            gpu,
            # Pools select by these, so a reading that fails must not change them.
            product=record.product,
            pci_address=gpu.pci_address
            or (None if record.pci_address in taken else record.pci_address),
            serial=record.serial,
            numa_node=record.numa_node,
            memory_bytes=record.memory_bytes,
            topology=record.topology,
            event_counts=record.event_counts,
        )
        gpus.append(with_verdicts(gpu, verdicts))
    ignored = {each.address for each in observed.pci_devices if each.is_ignored}
    nameless = (each for each in records if each.id is None and each.pci_address not in ignored)
    of_slots = [verdict.problem for record in nameless for verdict in verdicts_of(record, context)]
    return replace(
        observed,
        gpus=tuple(sorted(gpus, key=lambda gpu: gpu.index)),
        problems=(*observed.problems, *of_slots),
    )


def _host_problems(snapshot: Snapshot) -> Iterator[Problem]:
    if snapshot.maintenance:
        yield _paused(snapshot.maintenance)
    found, expected = len(snapshot.gpus), snapshot.expected_gpus
    if snapshot.is_authoritative and found < expected:
        seen = f"the host has {counted(found, 'GPU')}, and should have {expected}"
        fix = "Look for the others with `gpunode doctor`, or correct health.expected_gpus."
        yield Problem(problem_ids.GPU_TOO_FEW, Severity.FAULT, seen, fix)


def withdraw_together(snapshot: Snapshot, cause: str) -> Snapshot:
    seen = f"the other GPUs are withdrawn too, since {cause}"
    problem = Problem(
        problem_ids.GPU_WITHDRAWN_TOGETHER, Severity.WARNING, seen, "They return with it."
    )
    together = _passing(problem, Blame.OPERATOR)

    def withdrawn(gpu: Gpu) -> Gpu:
        is_out = any(each.withdraws and each.instance is None for each in gpu.verdicts)
        return gpu if is_out else with_verdicts(gpu, [*gpu.verdicts, together])

    inventories = (
        replace(each, gpus=tuple(map(withdrawn, each.gpus))) for each in snapshot.inventories
    )
    return replace(snapshot, inventories=tuple(inventories))


def _paused(maintenance: Maintenance) -> Problem:
    seen = f"paused for maintenance until {timestamp(maintenance.until)}: {maintenance.reason}"
    return Problem(
        problem_ids.AGENT_PAUSED, Severity.WARNING, seen, "`gpunode resume` ends it sooner."
    )


def _passing(problem: Problem, blame: Blame) -> Verdict:
    return Verdict(problem, blame, Action.NONE, Withdrawal.WHILE_SEEN)
