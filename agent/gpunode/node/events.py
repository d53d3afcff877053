"""Turns history events into Kubernetes Events: one for each GPU and reason, with a count."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpunode.model import Action, Blame, EventKind, HistoryEvent
from gpunode.node.condition import reason_of
from gpunode.util.text import timestamp

# The API server deletes an Event after an hour, so anything older is not worth sending.
MAX_AGE = 3600
REASONS = {
    EventKind.CLEARED: "GpuWarningCleared",
    EventKind.RECOVERED: "GpuRecovered",
    EventKind.RELEASED: "GpuReleased",
    EventKind.REPLACED: "GpuReplaced",
    EventKind.PAUSED: "GpunodePaused",
    EventKind.RESUMED: "GpunodeResumed",
}


@dataclass(frozen=True)
class NodeEvent:
    """A Kubernetes Event on the Node, which sums up the history events that have the same key."""

    key: str
    latest: HistoryEvent
    first_time: float
    count: int

    def manifest(self, node_name: str) -> dict[str, Any]:
        event = self.latest
        digest = hashlib.sha256(f"{node_name} {self.key}".encode()).hexdigest()[:16]
        return {
            "metadata": {"name": f"gpunode.{digest}"},
            # Kubelet uses the Node's name as its UID, and `kubectl describe node` expects that.
            "involvedObject": {"kind": "Node", "name": node_name, "uid": node_name},
            "source": {"component": "gpunode", "host": node_name},
            "reportingComponent": "gpunode",
            "type": "Warning" if _is_warning(event) else "Normal",
            "reason": REASONS.get(event.kind) or reason_of(event.code),
            "message": _message(event),
            "count": min(self.count, 2**31 - 1),
            "firstTimestamp": timestamp(self.first_time),
            "lastTimestamp": timestamp(event.last_time),
        }


def events_of(history: Iterable[HistoryEvent], wall_time: float) -> list[NodeEvent]:
    """Returns the recent Events, with those that withdraw or restore a GPU first.

    Reboots are left out, since kubelet reports them. An Event is also left out until the pods that
    it affected are known.
    """
    events: dict[str, NodeEvent] = {}
    for occurrence in history:
        if occurrence.kind is not EventKind.REBOOTED:
            gpu = occurrence.pci_address or occurrence.gpu_id
            key = f"{gpu} {occurrence.kind.value} {occurrence.code}"
            before = events.pop(key, None) or NodeEvent(key, occurrence, occurrence.time, 0)
            events[key] = NodeEvent(
                key, occurrence, before.first_time, before.count + occurrence.count
            )
    ready = [
        event
        for event in events.values()
        if event.latest.pods is not None and wall_time - event.latest.last_time < MAX_AGE
    ]
    return sorted(ready, key=lambda event: event.latest.kind.is_routine)


def _is_warning(event: HistoryEvent) -> bool:
    if event.kind is EventKind.EVENT:
        return event.action is not Action.NONE or event.blame is not Blame.APPLICATION
    return event.kind in (EventKind.FAULT, EventKind.WARNING)


def _message(event: HistoryEvent) -> str:
    names = [event.gpu_id, event.pci_address and f"at {event.pci_address}"]
    gpu = " ".join(filter(None, names)) or "This node"
    parts = [f"{gpu}: [{event.code}] {event.text.rstrip('.')}."]
    if event.process:
        parts.append(f"Process: {event.process}.")
    if event.pods:
        parts.append(f"Affected: {', '.join(event.pods)}.")
    return " ".join([*parts, event.next_step]).strip()
