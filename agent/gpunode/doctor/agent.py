"""Checks the agent, and passes on the problems that it reports."""

from collections.abc import Iterator, Sequence
from typing import Any

from gpunode.host import programs
from gpunode.model import Fact, Problem, Severity, Stage, problem_ids
from gpunode.util.root import Root
from gpunode.vendors.interface import Vendor

WHY = "Without the agent, no GPU is advertised to kubelet."
# The doctor has checks of its own for these, so it does not repeat what the agent reports.
CHECKED_BY_DOCTOR = ("hardware.", "node.", problem_ids.DRIVER_MODULE_MISSING)


def examine(
    root: Root, vendors: Sequence[Vendor], status: dict[str, Any] | None
) -> Iterator[Fact | Problem]:
    """Checks that the agent is running. `status` is its answer, or None if it gave none."""
    if status is None and programs.find(root, "gpunode"):
        seen, fix = "the agent is not running", "systemctl restart gpunode; journalctl -u gpunode"
        yield Problem(problem_ids.AGENT_STOPPED, Severity.FAULT, seen, fix, why=WHY)
    elif status is None:
        seen, fix = "the agent is not installed", "ansible-playbook playbooks/site.yml"
        yield Problem(problem_ids.AGENT_ABSENT, Severity.FAULT, seen, fix, why=WHY)
    else:
        yield Fact(Stage.AGENT, f"gpunode {status['version']}")
        for resource in status["resources"]:
            name, healthy, total = resource["name"], resource["healthy"], resource["total"]
            yield Fact(Stage.AGENT, f"{name}: {healthy} of {total} healthy")
        yield from _examine_injection(vendors, status)
        if hold := status.get("admission_hold"):
            protected = f"restarts of kubelet are protected by a lease on {hold['file']}"
            unprotected = f"restarts of kubelet are not protected, since {hold['reason']}"
            yield Fact(Stage.AGENT, protected if hold["protected"] else unprotected)


def _examine_injection(vendors: Sequence[Vendor], status: dict[str, Any]) -> Iterator[Problem]:
    """Yields a note for each vendor whose pods lack something with the direct Allocate response."""
    # An agent that has not been upgraded yet has no `reply` in its status.
    direct = {item["vendor"] for item in status["resources"] if item.get("reply") == "direct"}
    for vendor in vendors:
        if vendor.name in direct and vendor.direct_injection_note:
            default_cause = "the strategy is `direct`, or the CDI specs are missing"
            yield vendor.direct_injection_note(status["cdi"]["obstacle"] or default_cause)


def further_problems(status: dict[str, Any], results: Sequence[Fact | Problem]) -> list[Problem]:
    """Returns the problems that the agent has seen over time and the doctor's checks did not."""
    known = {result.id for result in results if isinstance(result, Problem)}
    return [
        Problem(
            problem["id"],
            Severity(problem["severity"]),
            seen=problem["seen"],
            fix=problem["fix"],
            why=_why(Severity(problem["severity"])),
            found_at=problem_ids.stage_of_prefix(problem["id"]),
        )
        for problem in status["problems"]
        if problem["id"] not in known and not problem["id"].startswith(CHECKED_BY_DOCTOR)
    ]


def as_unresponsive(result: Fact | Problem) -> Fact | Problem:
    """Turns "stopped" or "absent" into "unresponsive", for an agent that is known to be running."""
    if not isinstance(result, Problem) or result.id not in (
        problem_ids.AGENT_STOPPED,
        problem_ids.AGENT_ABSENT,
    ):
        return result
    return Problem(
        problem_ids.AGENT_UNRESPONSIVE,
        Severity.UNCHECKED,
        seen="the agent is running, but does not answer",
        fix="systemctl status gpunode; journalctl -u gpunode",
        why="It is starting, frozen or starved of CPU. It may still advertise the GPUs.",
    )


def invalid_config(cause: str) -> Problem:
    why = "The agent cannot start with this file. The other checks assumed the defaults."
    return Problem(
        problem_ids.CONFIG_INVALID, Severity.FAULT, cause, "gpunode config check", why=why
    )


def _why(severity: Severity) -> str:
    if severity is Severity.FAULT:
        return "The agent reports that GPUs are, or may be, out of service because of this."
    return "The agent reports that this holds up part of its work."
