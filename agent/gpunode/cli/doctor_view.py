"""The text output of `gpunode doctor` and `gpunode compare`."""

from collections.abc import Iterator
from typing import Any

import click

from gpunode.util.text import counted, listed, printable

COLOURS = {"ok": "green", "warning": "yellow", "unchecked": "yellow", "fault": "red"}
SUMMARIES = {"fault": "broken at", "unchecked": "could not check", "warning": "a warning at"}
STATE_WIDTH = len("unreachable")


def print_doctor(report: dict[str, Any]) -> None:
    """Prints a summary line, then each problem, then a line for each stage."""
    state = report["state"]
    summary = "ok" if state == "ok" else f"{SUMMARIES[state]} {report['first_broken'].value}"
    host = f"{report['host']} ({report['system']}, kernel {report['kernel']})"
    simulated = "  (simulated GPUs)" if report["simulated"] else ""
    click.echo(f"{printable(host)}: {_coloured(summary, state)}{simulated}")
    for problem in report["findings"]:
        severity = problem["severity"].value
        click.echo(f"\n{_coloured(severity, severity)} {printable(problem['id'])}")
        for part in ("seen", "why", "fix"):
            lines = map(printable, problem[part].splitlines())
            click.echo(f"  {part:<5} " + "\n        ".join(lines))
    click.echo()
    for stage in report["links"]:
        state = _coloured(stage["state"], stage["state"]) + " " * (9 - len(stage["state"]))
        facts = printable("; ".join(stage["facts"]))
        click.echo(f"{stage['name'].value:<8} {state} {facts}".rstrip())


def print_fleet(fleet: dict[str, Any]) -> None:
    """Prints the baseline group in full, and only the differences of the other groups."""
    click.echo(f"HOSTS  {'STATE':<{STATE_WIDTH}}  WHAT")
    for position, group in enumerate(fleet["groups"]):
        state = _coloured(f"{printable(group['state']):<{STATE_WIDTH}}", group["state"])
        click.echo(f"{len(group['hosts']):>5}  {state}  {printable(listed(group['hosts'], 6))}")
        for line in _details(group, in_full=position == 0):
            click.echo(f"{'':<{STATE_WIDTH + 11}}{printable(line)}")
    click.echo(
        f"{counted(len(fleet['hosts']), 'host')} in {counted(len(fleet['groups']), 'group')}"
    )


def _details(group: dict[str, Any], in_full: bool) -> Iterator[str]:
    for name, text in group["traits"].items():
        if name in group["differs_in"] or (in_full and text):
            yield f"{name:<8} {text or '-'}"
    example = f" (on {group['hosts'][0]})" if len(group["hosts"]) > 1 else ""
    for problem in group["findings"]:
        yield f"{problem['severity']:<8} {problem['id']}{example}: {problem['seen']}"
        if problem is group["findings"][0] and group["state"] != "ok":
            yield f"fix      {problem['fix']}"
    for host, error in group["errors"].items():
        yield f"{host}: {' '.join(str(error).split())}"


def _coloured(text: str, state: str) -> str:
    return click.style(text, fg=COLOURS.get(state), bold=state in COLOURS)
