"""`gpunode bundle`, which writes a support bundle."""

import socket
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from gpunode.cli import exits
from gpunode.cli.doctor import diagnose
from gpunode.cli.machine import load_checked_config, load_config_in_force, observe_machine
from gpunode.cli.options import FILE, config_option, json_option
from gpunode.cli.printing import print_report
from gpunode.config.settings import Config
from gpunode.daemon.control.client import ask_agent
from gpunode.support import archive, evidence
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import printable

# The doctor gets this share of a step's timeout, and needs the rest to report what did not answer.
DOCTOR_SHARE = 0.8


@click.command()
@config_option
@click.option("--output", "-o", type=FILE, metavar="FILE", help="Write to this new file.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 3600),
    default=30,
    metavar="SECONDS",
    show_default=True,
    help="Give up on each step after this.",
)
@json_option
@click.pass_obj
def bundle(
    root: Root, config_file: Path | None, output: Path | None, timeout: int, as_json: bool
) -> int:
    """Write an archive for a support case or an RMA, without credentials or job arguments."""

    try:
        config = load_config_in_force(root, config_file)
    except GpunodeError:
        if config_file:
            raise
        # The step for config.json reports the error.
        config = Config()

    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    name = f"gpunode-{socket.gethostname().replace('/', '_')}-{moment}"
    output = output or Path(f"{name}.tar.gz")
    with archive.created(output) as file, observe_machine(root, config) as machine:
        answers: dict[str, Callable[[], object]] = {
            "config.json": lambda: asdict(load_checked_config(root, config_file)),
            "status.json": partial(ask_agent, root, "status", timeout),
            "events.json": partial(ask_agent, root, "events", timeout),
        }
        steps = evidence.of_host(machine.root, machine.vendors, machine.store, timeout)
        skipped = {}
        if machine.maintenance(Clock()):
            skipped["driver"] = "gpunode is paused, so the driver is left alone"
        else:
            answers["doctor.json"] = partial(diagnose, root, config_file, DOCTOR_SHARE * timeout)
            for vendor in machine.vendors:
                steps |= vendor.diagnostics.evidence(timeout)
        steps |= {name: partial(archive.as_json, answer) for name, answer in answers.items()}
        omissions = archive.write(file, name, steps, skipped, timeout)

    print_report({"path": str(output), "omissions": omissions}, as_json, _print_outcome)
    return exits.WARNING if omissions else exits.OK


def _print_outcome(outcome: dict[str, Any]) -> None:
    click.echo(f"wrote {outcome['path']}")
    for name, cause in outcome["omissions"].items():
        click.echo(printable(f"without {name}: {cause}"))
