"""What the checks found, in the order of the chain, as the JSON that `doctor --json` prints."""

import socket
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from gpunode import __version__
from gpunode.base.root import Root
from gpunode.host.boot import running_kernel
from gpunode.host.system import read_system
from gpunode.model import Fact, Finding, Link, Severity

GRAVEST_FIRST = (Severity.FAULT, Severity.UNCHECKED, Severity.WARNING, Severity.NOTE)


def describe(root: Root, results: Sequence[Fact | Finding], simulated: bool) -> dict[str, Any]:
    findings = _in_order(_without_repeats(each for each in results if isinstance(each, Finding)))
    state = _state(findings)
    return {
        "version": __version__,
        "host": socket.gethostname(),
        "system": read_system(root).name,
        "kernel": running_kernel(root),
        "simulated": simulated,
        "state": state,
        "first_broken": None if state == "ok" else findings[0].link,
        "links": [_describe_link(link, results, findings) for link in Link],
        "findings": [asdict(finding) for finding in findings],
    }


def _without_repeats(findings: Iterable[Finding]) -> list[Finding]:
    return list({(finding.id, finding.seen): finding for finding in findings}.values())


def _in_order(findings: Iterable[Finding]) -> list[Finding]:
    """The first broken link leads, since what follows it is often only its echo."""
    links = list(Link)
    return sorted(findings, key=lambda f: (GRAVEST_FIRST.index(f.severity), links.index(f.link)))


def _state(ordered: Sequence[Finding]) -> str:
    is_fine = not ordered or ordered[0].severity is Severity.NOTE
    return "ok" if is_fine else ordered[0].severity.value


def _describe_link(
    link: Link, results: Sequence[Fact | Finding], findings: Sequence[Finding]
) -> dict[str, Any]:
    facts = [each.text for each in results if isinstance(each, Fact) and each.link is link]
    own = [finding for finding in findings if finding.link is link]
    return {"name": link, "state": _state(own) if facts or own else "skipped", "facts": facts}
