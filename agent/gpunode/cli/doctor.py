"""`gpunode doctor`, its unattended form `checkup`, and `compare` for reports from many hosts."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import click

from gpunode.cli import doctor_view, exits
from gpunode.cli.machine import load_config_in_force, observe_machine
from gpunode.cli.options import config_option, json_option, text_matching
from gpunode.cli.printing import print_report
from gpunode.config.settings import Config
from gpunode.daemon.checkups import result_file
from gpunode.daemon.control.client import AgentUnreachableError, ask_agent, is_agent_running
from gpunode.doctor import fleet
from gpunode.doctor.daemonsets import DaemonSet, parse_daemonsets
from gpunode.doctor.doctor import Doctor
from gpunode.doctor.report import as_checkup
from gpunode.model import CheckOptions
from gpunode.util.errors import GpunodeError
from gpunode.util.jsonfile import read_json
from gpunode.util.root import Root

T = TypeVar("T")
EXITS = {
    "ok": exits.OK,
    "warning": exits.WARNING,
    "fault": exits.FAULT,
    "unchecked": exits.COULD_NOT_CHECK,
}
# A check may wait for this share of the timeout. It needs the rest to start and to report.
CHECK_SHARE = 0.75
CHECKUP_TIMEOUT = 120


@click.command()
@config_option
@click.option(
    "--expected-gpus",
    type=click.IntRange(min=0),
    default=1,
    metavar="N",
    help="Report a fault if the host has fewer GPUs than this.",
)
@click.option(
    "--minimum-driver",
    type=text_matching(r"\d+(\.\d+)*", "a version such as 550.90"),
    metavar="VERSION",
    help="Report a fault if the driver is older than this.",
)
@click.option("--cdi", is_flag=True, help="Require a runtime that honours CDI devices.")
@click.option(
    "--daemonsets",
    type=click.File("rb"),
    metavar="FILE",
    help="Check what `kubectl get daemonsets -A -o json` printed; - is standard input.",
)
@click.option(
    "--timeout",
    type=click.IntRange(1, 3600),
    default=8,
    metavar="SECONDS",
    show_default=True,
    help="Stop waiting for the checks after this.",
)
@json_option
@click.pass_obj
def doctor(
    root: Root,
    config_file: Path | None,
    expected_gpus: int,
    minimum_driver: str | None,
    cdi: bool,
    daemonsets: BinaryIO | None,
    timeout: int,
    as_json: bool,
) -> int:
    """Find the first broken stage between the GPUs and the Node. Changes nothing."""

    installed = _read(daemonsets, parse_daemonsets) if daemonsets else None
    outcome = diagnose(root, config_file, timeout, expected_gpus, minimum_driver, cdi, installed)
    print_report(outcome, as_json, doctor_view.print_doctor)
    return EXITS[outcome["state"]]


@click.command()
@config_option
@click.pass_obj
def checkup(root: Root, config_file: Path | None) -> None:
    """Save the doctor's results for the metrics. Asks no driver and no API server."""

    outcome = diagnose(root, config_file, CHECKUP_TIMEOUT, is_passive=True)
    result_file(root).save(as_checkup(root, outcome))


@click.command()
@click.argument("file", type=click.File("rb"))
@json_option
def compare(file: BinaryIO, as_json: bool) -> int:
    """Group identical hosts and show the outliers. FILE has each `doctor --json` by host name."""

    outcome = _read(file, fleet.compare)
    print_report(outcome, as_json, doctor_view.print_fleet)
    codes = {EXITS.get(group["state"], exits.COULD_NOT_CHECK) for group in outcome["groups"]}
    return exits.FAULT if exits.FAULT in codes else max(codes, default=exits.OK)


def diagnose(
    root: Root,
    config_file: Path | None,
    timeout: float,
    expected_gpus: int = 1,
    minimum_driver: str | None = None,
    cdi: bool = False,
    daemonsets: Sequence[DaemonSet] | None = None,
    is_passive: bool = False,
) -> dict[str, Any]:
    """Runs the doctor on this host, and returns its report."""
    try:
        config, config_error = load_config_in_force(root, config_file), None
    except GpunodeError as error:
        config, config_error = Config(), str(error)
    with observe_machine(root, config) as machine:
        options = CheckOptions(
            CHECK_SHARE * timeout, expected_gpus, minimum_driver, machine.simulated, is_passive
        )
        return Doctor(
            root,
            machine.vendors,
            config,
            options,
            ask=partial(_ask, root, options.timeout / 2),
            is_agent_running=partial(is_agent_running, root),
            requires_cdi=cdi,
            daemonsets=daemonsets,
            config_error=config_error,
        ).diagnose(timeout)


def _read(file: BinaryIO, parse: Callable[[Any], T]) -> T:
    try:
        return parse(read_json(file))
    except GpunodeError as error:
        raise GpunodeError(f"{file.name}: {error}") from None


def _ask(root: Root, timeout: float, command: str) -> Any:
    try:
        return ask_agent(root, command, timeout)
    except AgentUnreachableError:
        return None
