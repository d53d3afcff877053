"""Commands that ask the running agent."""

import json

import click

from gpunode.base.root import Root
from gpunode.cli import exits
from gpunode.cli.options import json_option
from gpunode.daemon.client import ask_agent


@click.command()
@json_option
@click.pass_obj
def status(root: Root, as_json: bool) -> int:
    """Show the GPUs, who is being told of them, and what is missing."""
    report = ask_agent(root, "status")
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        from gpunode.cli.status_view import print_status

        print_status(report)
    return {"ok": exits.FINE, "fault": exits.FAULT}.get(report["state"], exits.WARNING)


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
