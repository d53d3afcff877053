"""The JSON that `gpunode explain` and `gpunode events` print."""

from collections.abc import Sequence
from typing import Any

from gpunode.health.ledger import GpuRecord
from gpunode.health.rules import HealthContext
from gpunode.health.snapshot import gpu_from_record, verdicts_of, with_verdicts
from gpunode.model import HistoryEvent, Snapshot, Verdict
from gpunode.util.text import timestamp


def describe_event(event: HistoryEvent) -> dict[str, Any]:
    times = {"time": timestamp(event.time), "last_time": timestamp(event.last_time)}
    return {**vars(event), **times, "pods": event.pods or ()}


def public_history(events: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the history for a user other than root, without the names of processes.

    The processes may belong to other users.
    """
    return [{**event, "process": None} for event in events]


def public_explanation(explanation: dict[str, Any]) -> dict[str, Any]:
    """Returns the explanation for a user other than root."""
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
    """Returns the GPU's own events, its slot's events that name no GPU, and the host's events."""

    def is_relevant(event: HistoryEvent) -> bool:
        if event.gpu_id or event.gpus:
            return record.id in (event.gpus or [event.gpu_id])
        return event.pci_address in (None, record.pci_address)

    return list(filter(is_relevant, history))


def explain(
    record: GpuRecord, snapshot: Snapshot, pods: Sequence[str] | None, context: HealthContext
) -> dict[str, Any]:
    """Returns everything that is known about one GPU. `pods` is None if kubelet did not answer."""
    listed = next((gpu for gpu in snapshot.gpus if gpu.id == record.id), None)
    gpu = listed or with_verdicts(gpu_from_record(record), verdicts_of(record, context))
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
        "history": [describe_event(event) for event in history_of(record, snapshot.history)],
    }
