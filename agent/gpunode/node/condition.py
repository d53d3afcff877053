"""The Node condition that says whether the GPUs are in order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpunode.model import Problem, Severity, Snapshot
from gpunode.util.text import counted, timestamp

# A Node condition whose type begins so is ours.
PREFIX = "Gpunode"
# True is bad, as with kubelet's and node-problem-detector's conditions.
TYPE = f"{PREFIX}Unhealthy"
MAX_MESSAGE_LENGTH = 1000


@dataclass(frozen=True)
class Condition:
    status: str
    reason: str
    message: str


def condition_of(snapshot: Snapshot) -> Condition:
    """It holds nothing that a repeat changes, so that a storm causes no writes."""
    gpus = snapshot.gpus
    summary = f"{sum(gpu.healthy for gpu in gpus)} of {counted(len(gpus), 'GPU')} take pods."
    of_host = [problem for each in snapshot.inventories for problem in each.problems]
    of_host += snapshot.problems
    causes = [gpu.fault for gpu in gpus if gpu.fault]
    causes += [each for each in of_host if each.severity is Severity.FAULT]
    causes = sorted(dict.fromkeys(causes), key=lambda each: each.severity is not Severity.FAULT)
    if not causes and not snapshot.maintenance:
        if doubt := snapshot.ledger_problem:
            return Condition(
                "Unknown", reason_of(doubt.id), f"{summary} {_sentence(snapshot, doubt)}"
            )
        return Condition("False", "Healthy" if gpus else "NoGpus", summary)

    message = " ".join([summary, *(_sentence(snapshot, cause) for cause in causes)])
    if len(message) > MAX_MESSAGE_LENGTH:
        message = f"{message[:MAX_MESSAGE_LENGTH]}... See `gpunode status` on the node."
    if snapshot.maintenance and all(each.severity is not Severity.FAULT for each in causes):
        return Condition("Unknown", "Maintenance", message)
    return Condition("True", reason_of(causes[0].id), message)


def condition_patch(
    status: Mapping[str, Any], wanted: Condition, wall_time: float
) -> dict[str, Any] | None:
    """None at rest: there is no heartbeat."""
    ours = (each for each in status.get("conditions") or () if each["type"] == TYPE)
    current: Mapping[str, Any] = next(ours, {})
    if all(current.get(key) == value for key, value in vars(wanted).items()):
        return None
    condition = {"type": TYPE, **vars(wanted), "lastHeartbeatTime": timestamp(wall_time)}
    if current.get("status") != wanted.status:
        condition["lastTransitionTime"] = timestamp(wall_time)
    return {"status": {"conditions": [condition]}}


def reason_of(code: str) -> str:
    """Kubernetes's spelling: `xid.79` is `Xid79`."""
    return "".join(char for char in code.title() if char.isalnum())


def _sentence(snapshot: Snapshot, cause: Problem) -> str:
    struck = {gpu.id for gpu in snapshot.gpus if gpu.fault == cause}
    lines = (each for each in snapshot.history if each.code == cause.id)
    latest = {gpu_id: each.pods for each in lines for gpu_id in each.gpus or [each.gpu_id]}
    pods = sorted({pod for gpu_id in struck for pod in latest.get(gpu_id) or ()})
    affected = f" Affected: {', '.join(pods)}." if pods else ""
    return f"[{cause.id}] {cause.seen.rstrip('.')}.{affected} {cause.fix}"
