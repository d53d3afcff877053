"""The Node condition that says whether the GPUs are healthy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpunode.model import Problem, Severity, Snapshot
from gpunode.util.text import counted, timestamp

# Every Node condition whose type has this prefix belongs to gpunode.
PREFIX = "Gpunode"
# The status True means a problem, as in kubelet's and node-problem-detector's conditions.
TYPE = f"{PREFIX}Unhealthy"
MAX_MESSAGE_LENGTH = 1000


@dataclass(frozen=True)
class NodeCondition:
    """The fields of the condition that depend on the snapshot."""

    status: str
    reason: str
    message: str


def condition_of(snapshot: Snapshot) -> NodeCondition:
    """Returns the condition for a snapshot.

    It contains no count or time that a repeated event would change, so that a storm of events
    causes no writes to the API server.
    """
    gpus = snapshot.gpus
    summary = f"{sum(gpu.healthy for gpu in gpus)} of {counted(len(gpus), 'GPU')} take pods."
    host_problems = [
        problem for inventory in snapshot.inventories for problem in inventory.problems
    ]
    host_problems += snapshot.problems
    causes = [gpu.fault for gpu in gpus if gpu.fault]
    causes += [problem for problem in host_problems if problem.severity is Severity.FAULT]
    causes = sorted(
        dict.fromkeys(causes), key=lambda problem: problem.severity is not Severity.FAULT
    )
    if not causes and not snapshot.maintenance:
        if problem := snapshot.ledger_problem:
            message = f"{summary} {_describe_cause(snapshot, problem)}"
            return NodeCondition("Unknown", reason_of(problem.id), message)
        return NodeCondition("False", "Healthy" if gpus else "NoGpus", summary)

    message = " ".join([summary, *(_describe_cause(snapshot, cause) for cause in causes)])
    if len(message) > MAX_MESSAGE_LENGTH:
        message = f"{message[:MAX_MESSAGE_LENGTH]}... See `gpunode status` on the node."
    if snapshot.maintenance and all(problem.severity is not Severity.FAULT for problem in causes):
        return NodeCondition("Unknown", "Maintenance", message)
    return NodeCondition("True", reason_of(causes[0].id), message)


def condition_patch(
    status: Mapping[str, Any], wanted: NodeCondition, wall_time: float
) -> dict[str, Any] | None:
    """Returns the patch for the Node's status, or None if it is correct. There is no heartbeat."""
    ours = (existing for existing in status.get("conditions") or () if existing["type"] == TYPE)
    current: Mapping[str, Any] = next(ours, {})
    if all(current.get(key) == value for key, value in vars(wanted).items()):
        return None
    condition = {"type": TYPE, **vars(wanted), "lastHeartbeatTime": timestamp(wall_time)}
    if current.get("status") != wanted.status:
        condition["lastTransitionTime"] = timestamp(wall_time)
    return {"status": {"conditions": [condition]}}


def reason_of(code: str) -> str:
    """Returns a code in the CamelCase that Kubernetes uses for reasons: `xid.79` is `Xid79`."""
    return "".join(char for char in code.title() if char.isalnum())


def _describe_cause(snapshot: Snapshot, cause: Problem) -> str:
    gpu_ids = {gpu.id for gpu in snapshot.gpus if gpu.fault == cause}
    events = (event for event in snapshot.history if event.code == cause.id)
    latest_pods = {
        gpu_id: event.pods for event in events for gpu_id in event.gpus or [event.gpu_id]
    }
    pods = sorted({pod for gpu_id in gpu_ids for pod in latest_pods.get(gpu_id) or ()})
    affected = f" Affected: {', '.join(pods)}." if pods else ""
    return f"[{cause.id}] {cause.seen.rstrip('.')}.{affected} {cause.fix}"
