"""The result of each check, and the overall state of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum


class Group(str, Enum):
    """The section of the report that a check belongs to."""

    READINGS = "readings"
    LABELS = "labels"
    METRICS = "metrics"
    KUBELET = "kubelet"
    PATHS = "paths"
    LIBCUDA = "libcuda"
    TIMING = "timing"
    CAPTURE = "capture"
    HOST = "host"


class CheckState(str, Enum):
    """How a check ended."""

    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAULT = "fault"


# The groups that a complete run must have checked. HOST holds only additional observations.
ESSENTIAL_GROUPS = tuple(group for group in Group if group is not Group.HOST)


@dataclass(frozen=True)
class Result:
    """The result of one check. Its fields are the keys in report.json."""

    group: Group
    name: str
    state: CheckState
    # What was seen, or why the check was skipped.
    detail: str
    # What was checked, such as "GPU 0". It is empty for a check of the whole host.
    subject: str = ""
    # For a comparison: gpunode's value, and nvidia-smi's before and after it, in the same units.
    ours: object = None
    theirs: tuple[object, ...] = ()


def skipped(groups: Sequence[Group], reason: str) -> list[Result]:
    """Returns the results of groups that cannot run at all."""
    return [Result(group, "all", CheckState.SKIPPED, reason) for group in groups]


def unchecked_groups(results: Sequence[Result]) -> list[Group]:
    """Returns the essential groups in which no check passed or failed."""
    # A slow start or poll gives a warning, but it was measured and so counts as checked.
    checked = {
        result.group
        for result in results
        if result.state in (CheckState.OK, CheckState.FAULT)
        or (result.group is Group.TIMING and result.ours)
    }
    return [group for group in ESSENTIAL_GROUPS if group not in checked]


def overall_state(results: Sequence[Result]) -> str:
    """Returns fault, unchecked, warning or ok, whichever applies first."""
    states = {result.state for result in results}
    if CheckState.FAULT in states:
        return "fault"
    if unchecked_groups(results):
        return "unchecked"
    return "warning" if CheckState.WARNING in states else "ok"
