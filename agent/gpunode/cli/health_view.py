"""Prints the results of `gpunode explain` and `gpunode events` as text."""

from collections.abc import Sequence
from typing import Any

import click

from gpunode.util.text import listed, printable

COLOURS = {"fault": "red", "warning": "yellow", "recovered": "green", "healthy": "green"}
WITHDRAWALS = {
    "never": "not withdrawn",
    "while-seen": "withdrawn while it lasts",
    "until-proof": "withdrawn until a reset, reboot or release",
    "until-release": "withdrawn until it is released or replaced",
}
# `explain` shows this many of the latest history events.
MAX_EXPLAINED_EVENTS = 10


def print_explanation(gpu: dict[str, Any], with_history: bool = True) -> None:
    title = "GPU" if gpu["index"] is None else f"GPU {gpu['index']}"
    click.echo(f"{title}: {_coloured(gpu['state'], COLOURS.get(gpu['state'], 'red'))}")
    counts = [f"{code} x{count}" for code, count in sorted(gpu["event_counts"].items())]
    facts = {
        "Product": gpu["product"],
        "ID": gpu["id"],
        "Serial": gpu["serial"],
        "PCI": gpu["pci_address"],
        "Pods": "unknown, since kubelet did not answer"
        if gpu["pods"] is None
        else listed(gpu["pods"]) or "none",
        "Events": listed(counts, 16),
        "Accepted": listed(gpu["waived"]),
    }
    for heading, text in facts.items():
        if text:
            click.echo(f"{heading:<9}{printable(text)}")
    for verdict in gpu["verdicts"]:
        severity = verdict["severity"]
        since = f", since {verdict['since']}" if verdict["since"] else ""
        click.echo(f"\n{_coloured(severity, COLOURS[severity])} {printable(verdict['id'])}{since}")
        summary = f"Blame: {verdict['blame']}. Action: {verdict['action']}."
        effect = WITHDRAWALS[verdict["withdrawal"]].capitalize()
        for line in (verdict["seen"], f"{summary} {effect}.", verdict["fix"]):
            click.echo(f"  {printable(line)}")
    if with_history and gpu["history"]:
        click.echo()
        print_events(gpu["history"][-MAX_EXPLAINED_EVENTS:])


def print_events(history: Sequence[dict[str, Any]]) -> None:
    if not history:
        click.echo("nothing has happened")
    for event in history:
        gpu = event["pci_address"] or event["gpu_id"] or "host"
        details = [
            event["instance"] is not None and f"instance {event['instance']}",
            event["count"] > 1 and f"{event['count']} times until {event['last_time']}",
            event["process"],
            event["pods"] and f"pod {listed(event['pods'])}",
        ]
        more = "; ".join(detail for detail in details if detail)
        kind = _coloured(f"{event['kind']:<9}", COLOURS.get(event["kind"]))
        text = f"{gpu:<12}  {event['code']}  {event['text']}" + (f" [{more}]" if more else "")
        click.echo(f"{event['time']}  {kind}  {printable(text)}")


def _coloured(text: str, colour: str | None) -> str:
    return click.style(text, fg=colour, bold=True) if colour else text
