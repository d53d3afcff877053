"""The history as Kubernetes Events on the Node: one for each GPU and reason, with a count."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpunode.model import Action, Blame, EventKind, HistoryEvent
from gpunode.node.condition import reason_of
from gpunode.util.text import timestamp

# The API server forgets an Event after an hour, and what is older is no news.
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
class Event:
    key: str
    latest: HistoryEvent
    first_time: float
    count: int

    def manifest(self, node_name: str) -> dict[str, Any]:
        event = self.latest
        digest = hashlib.sha256(f"{node_name} {self.key}".encode()).hexdigest()[:16]
        return {
            "metadata": {"name": f"gpunode.{digest}"},
            # The name as the UID, as kubelet has it and `kubectl describe node` looks for it.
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


def events_of(history: Iterable[HistoryEvent], wall_time: float) -> list[Event]:
    """What costs or returns capacity comes first. Kubelet itself tells of a reboot."""
    events: dict[str, Event] = {}
    for each in history:
        if each.kind is not EventKind.REBOOTED:
            key = f"{each.pci_address or each.gpu_id} {each.kind.value} {each.code}"
            before = events.pop(key, None) or Event(key, each, each.time, 0)
            events[key] = Event(key, each, before.first_time, before.count + each.count)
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
