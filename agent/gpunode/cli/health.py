"""The commands that explain a GPU's health, quarantine or release it, and pause the agent."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from gpunode.cli import exits, health_view
from gpunode.cli.options import dry_run_option, json_option
from gpunode.cli.printing import print_report
from gpunode.config.settings import Config
from gpunode.daemon.control.client import MAX_PAUSE_SECONDS, MAX_REASON_LENGTH, TIMEOUT, ask_agent
from gpunode.host.locks import command_changing_gpus
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

if TYPE_CHECKING:
    from gpunode.host.changes import Changes

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600}
MAX_NAMES = 64
MAX_NAME_LENGTH = 100


def _gpu(name: str) -> str:
    if len(name) > MAX_NAME_LENGTH:
        raise click.BadParameter("a GPU is named by its UUID, PCI address, serial number or index")
    return name


def _reason(text: str) -> str:
    if not 0 < len(text.strip()) <= MAX_REASON_LENGTH:
        raise click.BadParameter(f"give a reason of up to {MAX_REASON_LENGTH} characters")
    return text.strip()


def _duration(text: str) -> int:
    """Returns the seconds in a time such as 1h30m."""
    if not re.fullmatch(r"([0-9]{1,6}[smhd]){1,4}", text):
        raise click.BadParameter(f"{text!r} is not a time such as 90s, 30m or 1h30m")
    terms = re.findall(r"(\d+)(.)", text)
    seconds = sum(int(count) * SECONDS_PER_UNIT[unit] for count, unit in terms)
    if not 0 < seconds <= MAX_PAUSE_SECONDS:
        days = MAX_PAUSE_SECONDS // SECONDS_PER_UNIT["d"]
        raise click.BadParameter(f"a pause lasts from 1s to {days}d")
    return seconds


gpus_argument = click.argument("gpus", type=_gpu, nargs=-1, metavar="GPU...")
reason_option = click.option(
    "--reason", type=_reason, required=True, metavar="TEXT", help="The reason, for the history."
)


@click.command()
@click.argument("gpu", type=_gpu)
@json_option
@click.pass_obj
def explain(root: Root, gpu: str, as_json: bool) -> int:
    """Show a GPU's faults, what is to blame for each, and what to do.

    GPU is a UUID, PCI address, serial number or index.
    """
    explanation = ask_agent(root, "explain", gpu=gpu)
    print_report(explanation, as_json, health_view.print_explanation)
    severities = {verdict["severity"] for verdict in explanation["verdicts"]}
    return exits.FAULT if "fault" in severities else exits.WARNING if severities else exits.OK


@click.command()
@click.argument("gpu", type=_gpu, required=False)
@json_option
@click.pass_obj
def events(root: Root, gpu: str | None, as_json: bool) -> None:
    """Show what has happened to the GPUs, or to one, oldest first."""
    print_report(ask_agent(root, "events", gpu=gpu), as_json, health_view.print_events)


@click.command()
@gpus_argument
@click.option("--all", "is_all", is_flag=True, help="Every GPU.")
@reason_option
@dry_run_option
@json_option
@click.pass_obj
def quarantine(
    root: Root, gpus: Sequence[str], is_all: bool, reason: str, dry_run: bool, as_json: bool
) -> int:
    """Keep new pods off GPUs until they are released, even after a reboot."""
    changes = _request(root, "quarantine", dry_run, gpus=_chosen(gpus, is_all), reason=reason)
    return _report(changes, dry_run, as_json)


@click.command()
@gpus_argument
@click.option(
    "--all",
    "is_all",
    is_flag=True,
    help="Every GPU, except those that are missing or need replacing.",
)
@reason_option
@dry_run_option
@json_option
@click.pass_obj
def release(
    root: Root, gpus: Sequence[str], is_all: bool, reason: str, dry_run: bool, as_json: bool
) -> int:
    """Clear the quarantine and faults of GPUs, which return to service if they show no fault.

    A missing GPU that is released is no longer expected.
    """
    changes = _request(root, "release", dry_run, gpus=_chosen(gpus, is_all), reason=reason)
    return _report(changes, dry_run, as_json)


@click.command()
@click.option(
    "--for",
    "seconds",
    type=_duration,
    default="1h",
    show_default=True,
    metavar="TIME",
    help="When the pause ends by itself. A reboot ends it too.",
)
@click.option("--reason", type=_reason, default="maintenance", metavar="TEXT", help="The reason.")
@dry_run_option
@json_option
@click.pass_obj
def pause(root: Root, seconds: int, reason: str, dry_run: bool, as_json: bool) -> int:
    """Withdraw every GPU and close the driver, for a reset or an upgrade."""
    from gpunode.cli.machine import open_machine

    changes = _request(root, "pause", dry_run, seconds=seconds, reason=reason)
    # The command checks this, since the agent's confinement hides other processes' files from it.
    for vendor in () if dry_run else open_machine(root, Config()).vendors:
        if holders := vendor.processes.describe_open_processes():
            changes.warnings.append(f"The driver is still held by {holders}.")
    return _report(changes, dry_run, as_json)


@click.command()
@dry_run_option
@json_option
@click.pass_obj
def resume(root: Root, dry_run: bool, as_json: bool) -> int:
    """End a pause."""
    if command := command_changing_gpus(root):
        raise GpunodeError(f"{command} is changing the GPUs: try again when it has ended")
    return _report(_request(root, "resume", dry_run), dry_run, as_json)


def _chosen(gpus: Sequence[str], is_all: bool) -> Sequence[str] | None:
    """Returns the GPUs that were named, or None for all of them."""
    if bool(gpus) == is_all or len(gpus) > MAX_NAMES:
        raise click.UsageError(f"name up to {MAX_NAMES} GPUs, or give --all")
    return None if is_all else gpus


def _request(root: Root, command: str, dry_run: bool, **arguments: object) -> "Changes":
    from gpunode.host.changes import Changes

    return Changes(**ask_agent(root, command, TIMEOUT, dry_run=dry_run, **arguments))


def _report(changes: "Changes", dry_run: bool, as_json: bool) -> int:
    from gpunode.cli.changing import report_changes

    return report_changes(changes, dry_run, as_json)
