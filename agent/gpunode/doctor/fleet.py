"""Groups the reports of many hosts, so that the odd ones stand out."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from gpunode.util.errors import GpunodeError
from gpunode.util.text import version_key


def compare(reports: Any) -> dict[str, Any]:
    """Takes each host's report, or its `state` and `error` where there is none."""
    if not isinstance(reports, dict):
        raise GpunodeError("expected an object with each host's report under its name")
    alike: defaultdict[Any, list[str]] = defaultdict(list)
    for host in sorted(reports, key=lambda name: (version_key(name), name)):
        try:
            alike[_signature(reports[host])].append(host)
        except (AttributeError, KeyError, TypeError):
            raise GpunodeError(f"{host}: not what `gpunode doctor --json` prints") from None

    # The usual host is one that answered, and among equals one that works.
    groups = sorted(alike.items(), key=lambda g: (not g[0][1], -len(g[1]), g[0][0] != "ok"))
    usual = _traits(reports[groups[0][1][0]]) if groups else {}
    return {"groups": [_describe(hosts, reports, usual) for _, hosts in groups], "hosts": reports}


def _signature(report: Mapping[str, Any]) -> tuple[Any, ...]:
    """Equal for alike hosts. What a finding saw is left out, since it has addresses and pids."""
    findings = report.get("findings", ())
    texts = [each[part] for each in findings for part in ("id", "severity", "seen", "fix")]
    if not all(isinstance(text, str) for text in (report["state"], *texts)):
        raise TypeError
    return report["state"], tuple(_traits(report).items()), frozenset(f["id"] for f in findings)


def _traits(report: Mapping[str, Any]) -> dict[str, str]:
    if "error" in report:
        return {}
    links = {link["name"]: "; ".join(link["facts"]) for link in report["links"]}
    simulated = ", simulated GPUs" if report["simulated"] else ""
    return {"system": f"{report['system']}, kernel {report['kernel']}{simulated}", **links}


def _describe(
    hosts: list[str], reports: Mapping[str, Any], usual: Mapping[str, str]
) -> dict[str, Any]:
    example = reports[hosts[0]]
    traits = _traits(example)
    return {
        "hosts": hosts,
        "state": example["state"],
        "traits": traits,
        "differs_in": [name for name, text in traits.items() if text != usual.get(name)],
        "findings": example.get("findings", []),
        "errors": {host: reports[host]["error"] for host in hosts if "error" in reports[host]},
    }
