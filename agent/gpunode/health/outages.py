"""Distinguishes an outage of the whole host from a GPU's failure, and records it as one event.

Such an outage withdraws every GPU, but counts against none of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gpunode.health import gpu_state, history
from gpunode.health.ledger import ActiveFault, GpuRecord, Ledger
from gpunode.health.readings import bad_readings
from gpunode.health.rules import HealthContext, is_outage_code
from gpunode.model import Blame, DriverState, EventKind, Gpu, HistoryEvent, Inventory, Withdrawal
from gpunode.model.problem_ids import GPU_MISSING
from gpunode.util.text import counted


def host_wide_codes(
    inventory: Inventory, polled: Sequence[tuple[GpuRecord, Gpu]], context: HealthContext
) -> Mapping[str, set[str]]:
    """Returns, by record key, the codes in this poll that are the host's fault, not the GPU's."""
    is_down = inventory.driver.state not in (DriverState.READY, DriverState.NO_HARDWARE)
    codes: dict[str, set[str]] = {record.key: set() for record, _ in polled}
    for record, gpu in polled:
        if gpu.fault and (is_down or is_outage_code(gpu.fault.id)):
            codes[record.key].add(gpu.fault.id)

    # A GPU that had already failed, or has left the bus, says nothing about the host.
    on_bus = {device.address for device in inventory.pci_devices}
    relevant = {
        record.key: gpu
        for record, gpu in polled
        if not (gpu.fault and _has_failed_alone(record))
        and not (gpu.fault and gpu.fault.id == GPU_MISSING and record.pci_address not in on_bus)
    }
    # A failure is the host's if all of the remaining GPUs have one. For a single GPU, the rule
    # decides.
    failures = {key: gpu.fault.id for key, gpu in relevant.items() if gpu.fault}
    if len(failures) == len(relevant):
        for key, code in failures.items():
            if len(failures) > 1 or context.rules[code].blame is Blame.HOST:
                codes[key].add(code)
    if len(relevant) > 1:
        shared = set.intersection(*(_host_readings(gpu, context) for gpu in relevant.values()))
        for key in relevant:
            codes[key] |= shared
    return codes


def history_events(
    ledger: Ledger, before: Sequence[GpuRecord], after: Sequence[GpuRecord], context: HealthContext
) -> Iterator[HistoryEvent]:
    """Yields a history event if an outage of one vendor's GPUs begins or ends in this poll."""
    old, new = _host_wide_faults(before), _host_wide_faults(after)
    if new and not old:
        event = history.from_new_fault(next(iter(new.values())), None, context)
        text = f"{counted(len(new), 'GPU')} withdrawn: {event.text}"
        yield replace(event, text=text, gpus=tuple(new), pods=None)
    elif old and not new:
        # The symptoms may have changed, so the end is recorded under the code that began it.
        starts = (event.code for event in reversed(ledger.history) if old.keys() & set(event.gpus))
        code = next(starts, next(iter(old.values())).code)
        healthy = sum(not gpu_state.is_withdrawn(record, context) for record in after)
        text = f"has ended; {healthy} of {counted(len(after), 'GPU')} can take pods"
        event = history.new_event(EventKind.RECOVERED, code, text, None, context)
        yield replace(event, blame=context.rules[code].blame, gpus=tuple(old))


def _has_failed_alone(record: GpuRecord) -> bool:
    """Returns whether the GPU was already unwatched, for a reason other than the host."""
    return any(
        fault.is_unwatched and not fault.is_host_wide and fault.clean_since is None
        for fault in record.faults
    )


def _host_readings(gpu: Gpu, context: HealthContext) -> set[str]:
    """Returns the codes of the GPU's bad readings that are transient and blame the host."""
    rules = (context.rules[code] for code in bad_readings(gpu.probes))
    wanted = Blame.HOST, Withdrawal.WHILE_SEEN
    return {rule.code for rule in rules if (rule.blame, rule.withdrawal) == wanted}


def _host_wide_faults(records: Sequence[GpuRecord]) -> dict[str, ActiveFault]:
    return {
        record.key: fault for record in records for fault in record.faults if fault.is_host_wide
    }
