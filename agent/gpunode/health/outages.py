"""Tells an outage of the whole host from the failure of a GPU, and records it as one event.

Every GPU is withdrawn for such an outage, but none of them is to blame for it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gpunode.health import gpu_state, history
from gpunode.health.context import HealthContext
from gpunode.health.ledger import ActiveFault, GpuRecord, Ledger
from gpunode.health.rules import MISSING, is_outage_code
from gpunode.model import Blame, DriverState, EventKind, Gpu, HistoryEvent, Inventory, Withdrawal
from gpunode.util.text import counted


def host_wide_codes(
    observed: Inventory, polled: Sequence[tuple[GpuRecord, Gpu]], context: HealthContext
) -> Mapping[str, set[str]]:
    """Returns, by a record's key, the codes in this poll that are the host's and not the GPU's."""
    is_down = observed.driver.state not in (DriverState.READY, DriverState.NO_HARDWARE)
    codes: dict[str, set[str]] = {
        record.key: {gpu.fault.id}
        if gpu.fault and (is_down or is_outage_code(gpu.fault.id))
        else set()
        for record, gpu in polled
    }
    # A GPU that had failed already, or has left the bus, says nothing about the host.
    on_bus = {each.address for each in observed.pci_devices}
    witnesses = [
        (record, gpu)
        for record, gpu in polled
        if not (gpu.fault and _has_failed(record))
        and not (gpu.fault and gpu.fault.id == MISSING and record.pci_address not in on_bus)
    ]
    faults: dict[str, str] = {record.key: gpu.fault.id for record, gpu in witnesses if gpu.fault}
    if len(faults) == len(witnesses):
        for key, code in faults.items():
            if len(faults) > 1 or context.rules[code].blame is Blame.HOST:
                codes[key].add(code)
    if findings := [_host_findings(gpu, context) for _, gpu in witnesses]:
        for record, _ in witnesses:
            codes[record.key] |= set.intersection(*findings) if len(findings) > 1 else set()
    return codes


def lines(
    ledger: Ledger, before: Sequence[GpuRecord], after: Sequence[GpuRecord], context: HealthContext
) -> Iterator[HistoryEvent]:
    """Yields the line with which one vendor's outage begins or ends in this poll, if it does."""
    was, now = _struck(before), _struck(after)
    if now and not was:
        event = history.of_entry(next(iter(now.values())), None, context)
        text = f"{counted(len(now), 'GPU')} withdrawn: {event.text}"
        yield replace(event, text=text, gpus=tuple(now), pods=None)
    elif was and not now:
        # The symptoms may have changed, so the end takes the code that the outage began with.
        openings = (each for each in reversed(ledger.history) if was.keys() & set(each.gpus))
        code = next((each.code for each in openings), next(iter(was.values())).code)
        fit = sum(not gpu_state.is_withdrawn(record, context) for record in after)
        text = f"has ended; {fit} of {counted(len(after), 'GPU')} fit for pods"
        event = history.line(EventKind.RECOVERED, code, text, None, context)
        yield replace(event, blame=context.rules[code].blame, gpus=tuple(was))


def _has_failed(record: GpuRecord) -> bool:
    return any(
        entry.is_unwatched and not entry.is_host_wide and entry.clean_since is None
        for entry in record.entries
    )


def _host_findings(gpu: Gpu, context: HealthContext) -> set[str]:
    """Returns the codes of the GPU's readings that withdraw it for a while and blame the host."""
    rules = (context.rules[code] for code, detail in gpu.probes.items() if detail is not None)
    return {r.code for r in rules if (r.blame, r.withdrawal) == (Blame.HOST, Withdrawal.WHILE_SEEN)}


def _struck(records: Sequence[GpuRecord]) -> dict[str, ActiveFault]:
    return {each.key: entry for each in records for entry in each.entries if entry.is_host_wide}
