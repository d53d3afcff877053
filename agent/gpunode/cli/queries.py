"""`gpunode status` and `gpunode labels`, which ask the running agent."""

import json
import time
from collections.abc import Iterator
from typing import Any

import click

from gpunode.cli import exits
from gpunode.cli.options import json_option
from gpunode.daemon.control.client import AgentUnreachableError, ask_agent
from gpunode.util.root import Root

WATCH_INTERVAL = 1


@click.command()
@click.option("--watch", is_flag=True, help="Show each change, until interrupted.")
@json_option
@click.pass_obj
def status(root: Root, watch: bool, as_json: bool) -> int:
    """Show the GPUs, the advertised resources, and each problem with its fix."""
    if watch:
        _watch(root, as_json)
    report = ask_agent(root, "status")
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        from gpunode.cli.status_view import print_status

        print_status(report)
    return {"ok": exits.OK, "fault": exits.FAULT}.get(report["state"], exits.WARNING)


@click.command()
@json_option
@click.pass_obj
def labels(root: Root, as_json: bool) -> None:
    """Print the labels for this host's Node, as key=value lines."""
    values = ask_agent(root, "labels")
    if as_json:
        click.echo(json.dumps(values, indent=2))
    else:
        for key, value in values.items():
            click.echo(f"{key}={value}")


def _watch(root: Root, as_json: bool) -> None:
    if as_json:
        for report in _changes(root):
            click.echo(json.dumps(report))
    else:
        from gpunode.cli.status_view import watch_status

        watch_status(_changes(root))


def _changes(root: Root) -> Iterator[dict[str, Any]]:
    """Yields the status each time it changes, for ever. A restart of the agent does not end it."""
    last = None
    while True:
        try:
            report = ask_agent(root, "status")
        except AgentUnreachableError as error:
            report = {"error": str(error)}
        if report != last:
            yield report
        last = report
        time.sleep(WATCH_INTERVAL)
