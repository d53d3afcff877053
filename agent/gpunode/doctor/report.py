"""Builds the report that `doctor --json` prints, whose `links` are the stages."""

import socket
from collections.abc import Iterable, Sequence
from typing import Any

from gpunode import __version__
from gpunode.doctor.usage import headroom
from gpunode.host.boot import running_kernel
from gpunode.host.os_release import read_os_release
from gpunode.model import Checkup, Fact, Problem, Severity, Stage
from gpunode.util.root import Root

MOST_SEVERE_FIRST = (Severity.FAULT, Severity.UNCHECKED, Severity.WARNING, Severity.NOTE)


def describe(root: Root, results: Sequence[Fact | Problem], simulated: bool) -> dict[str, Any]:
    """Returns the report on these results, with the most important problem first."""
    problems = _in_order(
        _without_repeats(result for result in results if isinstance(result, Problem))
    )
    state = _state(problems)
    return {
        "version": __version__,
        "host": socket.gethostname(),
        "system": read_os_release(root).name,
        "kernel": running_kernel(root),
        "simulated": simulated,
        "state": state,
        "first_broken": None if state == "ok" else problems[0].stage,
        "links": [_describe_stage(stage, results, problems) for stage in Stage],
        "findings": [_describe_problem(problem) for problem in problems],
    }


def as_checkup(root: Root, report: dict[str, Any]) -> Checkup:
    """Returns what the metrics show of a report, together with the use of the kernel's limits."""
    [reboot] = [stage["state"] for stage in report["links"] if stage["name"] == Stage.REBOOT]
    problems = tuple(
        Problem(
            found["id"], found["severity"], found["seen"], found["fix"], found["why"], found["link"]
        )
        for found in report["findings"]
    )
    is_reboot_safe = None if reboot in ("skipped", "unchecked") else reboot == "ok"
    return Checkup(problems, tuple(headroom(root)), is_reboot_safe)


def _describe_problem(problem: Problem) -> dict[str, str]:
    return {"id": problem.id, "link": problem.stage, **problem.as_json(), "why": problem.why}


def _without_repeats(problems: Iterable[Problem]) -> list[Problem]:
    return list({(problem.id, problem.seen): problem for problem in problems}.values())


def _in_order(problems: Iterable[Problem]) -> list[Problem]:
    """Sorts by severity and then by stage, since a later fault often follows from an earlier."""
    stages = list(Stage)
    return sorted(
        problems,
        key=lambda problem: (
            MOST_SEVERE_FIRST.index(problem.severity),
            stages.index(problem.stage),
        ),
    )


def _state(ordered: Sequence[Problem]) -> str:
    is_fine = not ordered or ordered[0].severity is Severity.NOTE
    return "ok" if is_fine else ordered[0].severity.value


def _describe_stage(
    stage: Stage, results: Sequence[Fact | Problem], problems: Sequence[Problem]
) -> dict[str, Any]:
    facts = [fact.text for fact in results if isinstance(fact, Fact) and fact.stage is stage]
    own = [problem for problem in problems if problem.stage is stage]
    return {"name": stage, "state": _state(own) if facts or own else "skipped", "facts": facts}
