"""The history as Kubernetes Events on the Node: one for each GPU and reason, with a count."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpunode.base.text import timestamp
from gpunode.model import Action, Blame, Happening, Kind
from gpunode.node.condition import reason_of

# The API server forgets an Event after an hour, and what is older is no news.
MAX_AGE = 3600
REASONS = {
    Kind.CLEARED: "GpuWarningCleared",
    Kind.RECOVERED: "GpuRecovered",
    Kind.RELEASED: "GpuReleased",
    Kind.REPLACED: "GpuReplaced",
    Kind.PAUSED: "GpunodePaused",
    Kind.RESUMED: "GpunodeResumed",
}


@dataclass(frozen=True)
class Event:
    key: str
    latest: Happening
    first_time: float
    count: int

    def manifest(self, node_name: str) -> dict[str, Any]:
        happening = self.latest
        digest = hashlib.sha256(f"{node_name} {self.key}".encode()).hexdigest()[:16]
        return {
            "metadata": {"name": f"gpunode.{digest}"},
            # The name as the UID, as kubelet has it and `kubectl describe node` looks for it.
            "involvedObject": {"kind": "Node", "name": node_name, "uid": node_name},
            "source": {"component": "gpunode", "host": node_name},
            "reportingComponent": "gpunode",
            "type": "Warning" if _is_warning(happening) else "Normal",
            "reason": REASONS.get(happening.kind) or reason_of(happening.code),
            "message": _message(happening),
            "count": min(self.count, 2**31 - 1),
            "firstTimestamp": timestamp(self.first_time),
            "lastTimestamp": timestamp(happening.last_time),
        }


def events_of(history: Iterable[Happening], wall_time: float) -> list[Event]:
    """What costs or returns capacity comes first. Kubelet itself tells of a reboot."""
    events: dict[str, Event] = {}
    for each in history:
        if each.kind is not Kind.REBOOTED:
            key = f"{each.pci_address or each.gpu_id} {each.kind.value} {each.code}"
            before = events.pop(key, None) or Event(key, each, each.time, 0)
            events[key] = Event(key, each, before.first_time, before.count + each.count)
    ready = [
        event
        for event in events.values()
        if event.latest.pods is not None and wall_time - event.latest.last_time < MAX_AGE
    ]
    return sorted(ready, key=lambda event: event.latest.kind.is_routine)


def _is_warning(happening: Happening) -> bool:
    if happening.kind is Kind.EVENT:
        return happening.action is not Action.NONE or happening.blame is not Blame.APPLICATION
    return happening.kind in (Kind.FAULT, Kind.WARNING)


def _message(happening: Happening) -> str:
    names = [happening.gpu_id, happening.pci_address and f"at {happening.pci_address}"]
    gpu = " ".join(filter(None, names)) or "This node"
    parts = [f"{gpu}: [{happening.code}] {happening.text.rstrip('.')}."]
    if happening.process:
        parts.append(f"Process: {happening.process}.")
    if happening.pods:
        parts.append(f"Affected: {', '.join(happening.pods)}.")
    return " ".join([*parts, happening.next_step]).strip()
