"""What the checks found, in the order of the chain, as the JSON that `doctor --json` prints."""

import socket
from collections.abc import Iterable, Sequence
from typing import Any

from gpunode import __version__
from gpunode.doctor.usage import headroom
from gpunode.host.boot import running_kernel
from gpunode.host.system import read_system
from gpunode.model import Checkup, Fact, Problem, Severity, Stage
from gpunode.util.root import Root

GRAVEST_FIRST = (Severity.FAULT, Severity.UNCHECKED, Severity.WARNING, Severity.NOTE)


def describe(root: Root, results: Sequence[Fact | Problem], simulated: bool) -> dict[str, Any]:
    findings = _in_order(_without_repeats(each for each in results if isinstance(each, Problem)))
    state = _state(findings)
    return {
        "version": __version__,
        "host": socket.gethostname(),
        "system": read_system(root).name,
        "kernel": running_kernel(root),
        "simulated": simulated,
        "state": state,
        "first_broken": None if state == "ok" else findings[0].stage,
        "links": [_describe_link(link, results, findings) for link in Stage],
        "findings": [_describe_problem(finding) for finding in findings],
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


def _without_repeats(findings: Iterable[Problem]) -> list[Problem]:
    return list({(finding.id, finding.seen): finding for finding in findings}.values())


def _in_order(findings: Iterable[Problem]) -> list[Problem]:
    """The first broken link leads, since what follows it is often only its echo."""
    links = list(Stage)
    return sorted(findings, key=lambda f: (GRAVEST_FIRST.index(f.severity), links.index(f.stage)))


def _state(ordered: Sequence[Problem]) -> str:
    is_fine = not ordered or ordered[0].severity is Severity.NOTE
    return "ok" if is_fine else ordered[0].severity.value


def _describe_link(
    link: Stage, results: Sequence[Fact | Problem], findings: Sequence[Problem]
) -> dict[str, Any]:
    facts = [each.text for each in results if isinstance(each, Fact) and each.stage is link]
    own = [finding for finding in findings if finding.stage is link]
    return {"name": link, "state": _state(own) if facts or own else "skipped", "facts": facts}
