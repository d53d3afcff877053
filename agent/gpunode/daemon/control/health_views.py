"""The JSON that `gpunode explain` and `gpunode events` print."""

from collections.abc import Sequence
from typing import Any

from gpunode.health.context import HealthContext
from gpunode.health.ledger import GpuRecord
from gpunode.health.snapshot import remembered, verdicts_of, with_verdicts
from gpunode.model import HistoryEvent, Snapshot, Verdict
from gpunode.util.text import timestamp


def describe_happening(event: HistoryEvent) -> dict[str, Any]:
    times = {"time": timestamp(event.time), "last_time": timestamp(event.last_time)}
    return {**vars(event), **times, "pods": event.pods or ()}


def public_history(lines: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without the processes, which may be other users'."""
    return [{**line, "process": None} for line in lines]


def public_explanation(explanation: dict[str, Any]) -> dict[str, Any]:
    return {**explanation, "history": public_history(explanation["history"])}


def describe_verdict(verdict: Verdict) -> dict[str, Any]:
    return {
        **verdict.problem.as_json(),
        "blame": verdict.blame,
        "action": verdict.action,
        "withdrawal": verdict.withdrawal,
        "since": None if verdict.since is None else timestamp(verdict.since),
        "instance": verdict.instance,
    }


def history_of(record: GpuRecord, history: Sequence[HistoryEvent]) -> list[HistoryEvent]:
    """Its own lines, those of its slot that name no GPU, and those of the whole host."""

    def concerns_it(line: HistoryEvent) -> bool:
        if line.gpu_id or line.gpus:
            return record.id in (line.gpus or [line.gpu_id])
        return line.pci_address in (None, record.pci_address)

    return list(filter(concerns_it, history))


def explain(
    record: GpuRecord, snapshot: Snapshot, pods: Sequence[str] | None, context: HealthContext
) -> dict[str, Any]:
    listed = next((gpu for gpu in snapshot.gpus if gpu.id == record.id), None)
    gpu = listed or with_verdicts(remembered(record), verdicts_of(record, context))
    return {
        "id": record.id,
        "index": listed and listed.index,
        "vendor": record.vendor,
        "product": record.product,
        "serial": record.serial,
        "pci_address": record.pci_address,
        "state": ("healthy" if gpu.healthy else "withdrawn") if listed else "not listed",
        "pods": pods,
        "verdicts": [describe_verdict(verdict) for verdict in gpu.verdicts],
        "event_counts": record.event_counts,
        "clean_readings": sorted(code for code, found in gpu.probes.items() if found is None),
        "waived": record.waived,
        "baseline": record.baseline,
        "history": [describe_happening(each) for each in history_of(record, snapshot.history)],
    }
