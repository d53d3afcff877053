"""`gpunode explain` and `gpunode events` for people."""

from collections.abc import Sequence
from typing import Any

import click

from gpunode.util.text import listed, printable

COLOURS = {"fault": "red", "warning": "yellow", "recovered": "green", "healthy": "green"}
WITHDRAWALS = {
    "never": "costs no capacity",
    "while-seen": "withdrawn while it lasts",
    "until-proof": "withdrawn until a reset, reboot or release",
    "until-release": "withdrawn until it is released or replaced",
}
LINES_EXPLAINED = 10


def print_explanation(gpu: dict[str, Any], with_history: bool = True) -> None:
    title = "GPU" if gpu["index"] is None else f"GPU {gpu['index']}"
    click.echo(f"{title}: {_coloured(gpu['state'], COLOURS.get(gpu['state'], 'red'))}")
    counts = [f"{code} x{count}" for code, count in sorted(gpu["event_counts"].items())]
    facts = {
        "Product": gpu["product"],
        "ID": gpu["id"],
        "Serial": gpu["serial"],
        "PCI": gpu["pci_address"],
        "Pods": "kubelet does not say" if gpu["pods"] is None else listed(gpu["pods"]) or "none",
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
        judgement = f"Blame: {verdict['blame']}. Action: {verdict['action']}."
        effect = WITHDRAWALS[verdict["withdrawal"]].capitalize()
        for line in (verdict["seen"], f"{judgement} {effect}.", verdict["fix"]):
            click.echo(f"  {printable(line)}")
    if with_history and gpu["history"]:
        click.echo()
        print_events(gpu["history"][-LINES_EXPLAINED:])


def print_events(history: Sequence[dict[str, Any]]) -> None:
    if not history:
        click.echo("nothing has happened")
    for each in history:
        place = each["pci_address"] or each["gpu_id"] or "host"
        details = [
            each["instance"] is not None and f"instance {each['instance']}",
            each["count"] > 1 and f"{each['count']} times until {each['last_time']}",
            each["process"],
            each["pods"] and f"pod {listed(each['pods'])}",
        ]
        more = "; ".join(detail for detail in details if detail)
        kind = _coloured(f"{each['kind']:<9}", COLOURS.get(each["kind"]))
        text = f"{place:<12}  {each['code']}  {each['text']}" + (f" [{more}]" if more else "")
        click.echo(f"{each['time']}  {kind}  {printable(text)}")


def _coloured(text: str, colour: str | None) -> str:
    return click.style(text, fg=colour, bold=True) if colour else text
