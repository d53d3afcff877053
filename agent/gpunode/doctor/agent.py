"""The agent, and the problems that it knows of."""

from collections.abc import Iterator, Sequence
from typing import Any

from gpunode.base.root import Root
from gpunode.host import programs
from gpunode.model import Fact, Finding, Link, Severity

NOT_SERVED = "Without the agent, kubelet is told of no GPU."
# By the first part of a problem's id. Those of the Node are seen afresh by its own check.
LINKS = {
    "driver": Link.LIBRARY,
    "gpu": Link.LIBRARY,
    "xid": Link.LIBRARY,
    "memory": Link.LIBRARY,
    "recovery": Link.LIBRARY,
    "ras": Link.LIBRARY,
    "amdgpu": Link.LIBRARY,
    "pcie": Link.PCI,
    "fabric": Link.FABRIC,
    "nvlink": Link.FABRIC,
    "sxid": Link.FABRIC,
    "devices": Link.DEVICES,
    "limits": Link.LIMITS,
    "kubelet": Link.KUBELET,
}
SEEN_AFRESH = ("hardware.", "node.", "driver.module_missing")


def examine(root: Root, status: dict[str, Any] | None) -> Iterator[Fact | Finding]:
    if status is None and programs.find(root, "gpunode"):
        seen, fix = "the agent is not running", "systemctl restart gpunode; journalctl -u gpunode"
        yield Finding("agent.stopped", Link.AGENT, Severity.FAULT, seen, NOT_SERVED, fix)
    elif status is None:
        seen, fix = "the agent is not installed", "ansible-playbook playbooks/site.yml"
        yield Finding("agent.absent", Link.AGENT, Severity.FAULT, seen, NOT_SERVED, fix)
    else:
        yield Fact(Link.AGENT, f"gpunode {status['version']}")
        for each in status["resources"]:
            yield Fact(Link.AGENT, f"{each['name']}: {each['healthy']} of {each['total']} healthy")
        yield from _examine_replies(status)


def _examine_replies(status: dict[str, Any]) -> Iterator[Finding]:
    """Yields a note if NVIDIA's GPUs get the direct reply, under which no hook runs."""
    # An agent that has not been upgraded yet does not name its reply.
    if not any((r["vendor"], r.get("reply")) == ("nvidia", "direct") for r in status["resources"]):
        return
    cause = status["cdi"]["obstacle"] or "the strategy is `direct`, or the CDI specs are missing"
    yield Finding(
        "injection.no_hooks",
        Link.AGENT,
        Severity.NOTE,
        seen=f"pods get the direct reply, which cannot update their ld cache: {cause}",
        why="An image whose ld cache names an older compat libcuda, and whose LD_LIBRARY_PATH "
        "lacks /usr/local/nvidia/lib64, fails with CUDA error 803. vLLM 0.9 and 0.10 do.",
        fix="Use CDI, with containerd 1.7.2 or later, kubelet 1.31 or later and `gpunode runtime "
        "configure`. Or put /usr/local/nvidia/lib64 first in such a pod's LD_LIBRARY_PATH.",
    )


def further_problems(status: dict[str, Any], results: Sequence[Fact | Finding]) -> list[Finding]:
    """What the agent has seen over time, and one look did not show."""
    known = {each.id for each in results if isinstance(each, Finding)}
    return [
        Finding(
            problem["id"],
            LINKS.get(problem["id"].partition(".")[0], Link.AGENT),
            Severity(problem["severity"]),
            problem["seen"],
            _why(Severity(problem["severity"])),
            problem["fix"],
        )
        for problem in status["problems"]
        if problem["id"] not in known and not problem["id"].startswith(SEEN_AFRESH)
    ]


def without_answer(result: Fact | Finding) -> Fact | Finding:
    """Corrects a result of `examine` for an agent that is known to be running."""
    if not isinstance(result, Finding) or result.id not in ("agent.stopped", "agent.absent"):
        return result
    return Finding(
        "agent.unresponsive",
        Link.AGENT,
        Severity.UNCHECKED,
        seen="the agent is running, but does not answer",
        why="It is starting, frozen or starved of CPU. It may still hold the GPUs and offer them.",
        fix="systemctl status gpunode; journalctl -u gpunode",
    )


def invalid_config(cause: str) -> Finding:
    why = "The agent cannot start with this file. The other checks assumed the defaults."
    return Finding("config.invalid", Link.AGENT, Severity.FAULT, cause, why, "gpunode config check")


def _why(severity: Severity) -> str:
    if severity is Severity.FAULT:
        return "The agent reports that GPUs are, or may be, out of service for this."
    return "The agent reports that part of its work waits for this."
