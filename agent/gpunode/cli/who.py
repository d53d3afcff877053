"""`gpunode who`, which shows who uses the GPUs."""

import asyncio
import os
from pathlib import Path

import click

from gpunode.cli import exits
from gpunode.cli.machine import load_config_in_force, open_machine
from gpunode.cli.options import config_option, json_option
from gpunode.cli.printing import print_report
from gpunode.cli.who_view import print_who
from gpunode.config.settings import Config
from gpunode.daemon.control.client import ask_agent
from gpunode.support.who import Survey
from gpunode.util.clock import Clock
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
    """Show which pod is allocated each GPU, who uses it, and where the two differ. Needs root."""

    if root.is_real and os.geteuid():
        click.echo("gpunode: only root can see other users' processes: use sudo", err=True)
        return exits.COULD_NOT_CHECK
    status = ask_agent(root, "status")
    try:
        config = load_config_in_force(root, config_file)
    except GpunodeError:
        # A running agent survives an invalid config file.
        config = Config()
    vendors = open_machine(root, config, dry_run=True).vendors
    report = asyncio.run(Survey(root, Clock(), timeout).take(vendors, status))
    print_report(report, as_json, print_who)
    states = {usage["state"] for gpu in report["gpus"] for usage in gpu["claims"]}
    if states & {"unallocated", "orphaned"}:
        return exits.WARNING
    return exits.COULD_NOT_CHECK if report["gaps"] else exits.OK
