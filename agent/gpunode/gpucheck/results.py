"""The outcome of each check, and of the whole run."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum


class Group(str, Enum):
    READINGS = "readings"
    LABELS = "labels"
    METRICS = "metrics"
    KUBELET = "kubelet"
    PATHS = "paths"
    LIBCUDA = "libcuda"
    TIMING = "timing"
    CAPTURE = "capture"
    HOST = "host"


class State(str, Enum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAULT = "fault"


# Those that a complete run has checked. HOST holds only remarks.
ESSENTIAL_GROUPS = tuple(group for group in Group if group is not Group.HOST)


@dataclass(frozen=True)
class Result:
    group: Group
    name: str
    state: State
    # What was seen, or why the check was skipped.
    detail: str
    # Such as "GPU 0". Empty for the whole host.
    subject: str = ""
    # Of a comparison: our value, and nvidia-smi's before and after it, in our units.
    ours: object = None
    theirs: tuple[object, ...] = ()


def skipped(groups: Sequence[Group], reason: str) -> list[Result]:
    """Returns the results of groups that cannot run at all."""
    return [Result(group, "all", State.SKIPPED, reason) for group in groups]


def unchecked_groups(results: Sequence[Result]) -> list[Group]:
    """Returns the essential groups in which no check passed or failed."""
    # A slow start or poll is a warning, and has been measured all the same.
    checked = {
        result.group
        for result in results
        if result.state in (State.OK, State.FAULT) or (result.group is Group.TIMING and result.ours)
    }
    return [group for group in ESSENTIAL_GROUPS if group not in checked]


def overall_state(results: Sequence[Result]) -> str:
    """Returns fault, unchecked, warning or ok, whichever applies first."""
    states = {result.state for result in results}
    if State.FAULT in states:
        return "fault"
    if unchecked_groups(results):
        return "unchecked"
    return "warning" if State.WARNING in states else "ok"
