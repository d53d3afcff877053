"""`gpunode who`."""

import json
import os
from pathlib import Path

import click

from gpunode.cli import exits
from gpunode.cli.options import config_option, json_option
from gpunode.config.settings import Config
from gpunode.daemon.control.client import ask_agent
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root


@click.command()
@config_option
@click.option(
    "--timeout",
    type=click.IntRange(1, 3600),
    default=20,
    metavar="SECONDS",
    show_default=True,
    help="Stop waiting for the driver after this.",
)
@json_option
@click.pass_obj
def who(root: Root, config_file: Path | None, timeout: int, as_json: bool) -> int:
    """Show who holds each GPU, who uses it, and where the two differ. Needs root."""
    import asyncio

    from gpunode.cli.machine import load_config_in_force, open_machine
    from gpunode.support.who import Survey
    from gpunode.util.clock import Clock

    if root.is_real and os.geteuid():
        click.echo("gpunode: only root can see other users' processes: use sudo", err=True)
        return exits.COULD_NOT_CHECK
    status = ask_agent(root, "status")
    try:
        config = load_config_in_force(root, config_file)
    except GpunodeError:  # A running agent outlives a bad file.
        config = Config()
    vendors = open_machine(root, config, dry_run=True).vendors
    report = asyncio.run(Survey(root, Clock(), timeout).take(vendors, status))
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        from gpunode.cli.who_view import print_who

        print_who(report)
    states = {claim["state"] for gpu in report["gpus"] for claim in gpu["claims"]}
    if states & {"unallocated", "orphaned"}:
        return exits.WARNING
    return exits.COULD_NOT_CHECK if report["gaps"] else exits.FINE
