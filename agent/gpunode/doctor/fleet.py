"""Groups the doctor's reports from many hosts, so that the outliers stand out."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from gpunode.util.errors import GpunodeError
from gpunode.util.text import version_key


def compare(reports: Any) -> dict[str, Any]:
    """Groups identical hosts, and says how each group differs from the most common one.

    `reports` has each host's report by name, or its `state` and `error` if it gave no report.
    """
    if not isinstance(reports, dict):
        raise GpunodeError("expected an object with each host's report under its name")
    by_signature: defaultdict[Any, list[str]] = defaultdict(list)
    for host in sorted(reports, key=lambda name: (version_key(name), name)):
        try:
            by_signature[_signature(reports[host])].append(host)
        except (AttributeError, KeyError, TypeError):
            raise GpunodeError(f"{host}: not what `gpunode doctor --json` prints") from None

    # The baseline is the largest group that answered. Among groups of one size, a healthy one wins.
    groups = sorted(
        by_signature.items(),
        key=lambda group: (not group[0][1], -len(group[1]), group[0][0] != "ok"),
    )
    baseline = _traits(reports[groups[0][1][0]]) if groups else {}
    return {
        "groups": [_describe(hosts, reports, baseline) for _, hosts in groups],
        "hosts": reports,
    }


def _signature(report: Mapping[str, Any]) -> tuple[Any, ...]:
    """Returns a value that is equal for identical hosts. Raises if the report is malformed.

    A problem's `seen` text is left out, since it has addresses and pids.
    """
    problems = report.get("findings", ())
    texts = [problem[part] for problem in problems for part in ("id", "severity", "seen", "fix")]
    if not all(isinstance(text, str) for text in (report["state"], *texts)):
        raise TypeError
    return (
        report["state"],
        tuple(_traits(report).items()),
        frozenset(problem["id"] for problem in problems),
    )


def _traits(report: Mapping[str, Any]) -> dict[str, str]:
    """Returns the facts by which hosts are compared, for the system and for each stage."""
    if "error" in report:
        return {}
    stages = {stage["name"]: "; ".join(stage["facts"]) for stage in report["links"]}
    simulated = ", simulated GPUs" if report["simulated"] else ""
    return {"system": f"{report['system']}, kernel {report['kernel']}{simulated}", **stages}


def _describe(
    hosts: list[str], reports: Mapping[str, Any], baseline: Mapping[str, str]
) -> dict[str, Any]:
    example = reports[hosts[0]]
    traits = _traits(example)
    return {
        "hosts": hosts,
        "state": example["state"],
        "traits": traits,
        "differs_in": [name for name, text in traits.items() if text != baseline.get(name)],
        "findings": example.get("findings", []),
        "errors": {host: reports[host]["error"] for host in hosts if "error" in reports[host]},
    }
