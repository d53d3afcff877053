"""`gpunode doctor`, its unattended form, and `gpunode compare` for its reports from many hosts."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import click

from gpunode.cli import doctor_view, exits
from gpunode.cli.options import config_option, json_option, spelled
from gpunode.cli.runtime import NVIDIA_HANDLER
from gpunode.config.settings import Config
from gpunode.daemon.control.client import AgentUnreachableError, ask_agent, is_agent_running
from gpunode.model import CheckOptions, Checkup, Problem, Stage
from gpunode.util.errors import GpunodeError
from gpunode.util.jsonfile import read_json
from gpunode.util.root import Root

if TYPE_CHECKING:
    from gpunode.doctor.daemonsets import DaemonSet

T = TypeVar("T")
EXITS = {
    "ok": exits.FINE,
    "warning": exits.WARNING,
    "fault": exits.FAULT,
    "unchecked": exits.COULD_NOT_CHECK,
}
# Of the time-out, a check may wait for this share. It needs the rest to start and to report.
PATIENCE = 0.75
CHECKUP_TIMEOUT = 120


@click.command()
@config_option
@click.option(
    "--expected-gpus",
    type=click.IntRange(min=0),
    default=1,
    metavar="N",
    help="Fewer than this is a fault.",
)
@click.option(
    "--minimum-driver",
    type=spelled(r"\d+(\.\d+)*", "a version such as 550.90"),
    metavar="VERSION",
    help="An older driver is a fault.",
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
    """Find the first broken link between the GPUs and the Node. Changes nothing."""
    from gpunode.doctor.daemonsets import parse_daemonsets

    installed = _read(daemonsets, parse_daemonsets) if daemonsets else None
    outcome = diagnose(root, config_file, timeout, expected_gpus, minimum_driver, cdi, installed)
    if as_json:
        click.echo(json.dumps(outcome, indent=2))
    else:
        doctor_view.print_report(outcome)
    return EXITS[outcome["state"]]


@click.command()
@config_option
@click.pass_obj
def checkup(root: Root, config_file: Path | None) -> None:
    """Leave the doctor's findings for the metrics. Asks no driver and no API server."""
    from gpunode.daemon.checkups import result_file
    from gpunode.doctor.usage import headroom

    report = diagnose(root, config_file, CHECKUP_TIMEOUT, is_passive=True)
    [reboot] = [link["state"] for link in report["links"] if link["name"] == Stage.REBOOT]
    problems = tuple(
        Problem(
            found["id"], found["severity"], found["seen"], found["fix"], found["why"], found["link"]
        )
        for found in report["findings"]
    )
    is_reboot_safe = None if reboot in ("skipped", "unchecked") else reboot == "ok"
    result_file(root).save(Checkup(problems, tuple(headroom(root)), is_reboot_safe))


@click.command()
@click.argument("file", type=click.File("rb"))
@json_option
def compare(file: BinaryIO, as_json: bool) -> int:
    """Group alike hosts and show the outliers. FILE has each `doctor --json` by host name."""
    from gpunode.doctor import fleet

    outcome = _read(file, fleet.compare)
    if as_json:
        click.echo(json.dumps(outcome, indent=2))
    else:
        doctor_view.print_fleet(outcome)
    codes = {EXITS.get(group["state"], exits.COULD_NOT_CHECK) for group in outcome["groups"]}
    return exits.FAULT if exits.FAULT in codes else max(codes, default=exits.FINE)


def diagnose(
    root: Root,
    config_file: Path | None,
    timeout: float,
    expected_gpus: int = 1,
    minimum_driver: str | None = None,
    cdi: bool = False,
    daemonsets: "Sequence[DaemonSet] | None" = None,
    is_passive: bool = False,
) -> dict[str, Any]:
    from gpunode.cli.machine import load_config_in_force, observe_machine
    from gpunode.doctor import agent, report
    from gpunode.doctor.doctor import Doctor
    from gpunode.runtime.checks import RuntimeRequirements
    from gpunode.vendors.nvidia.runtime import obeys_visible_devices

    try:
        config, findings = load_config_in_force(root, config_file), []
    except GpunodeError as error:
        config, findings = Config(), [agent.invalid_config(str(error))]

    with observe_machine(root, config) as machine:
        options = CheckOptions(
            PATIENCE * timeout, expected_gpus, minimum_driver, machine.simulated, is_passive
        )
        ask = partial(_ask, root, options.timeout / 2)
        servings = config.base_profile, *config.profiles.values()
        present = [
            vendor for vendor in machine.vendors if vendor.source.pci_gpus()
        ] or machine.vendors
        injections = [
            vendor.devices.injection_config(each) for vendor in present for each in servings
        ]
        cdi = cdi or any(each.needs_cdi for each in injections)
        toolkit = any(each.needs_toolkit for each in injections)
        needs = RuntimeRequirements(
            cdi, NVIDIA_HANDLER, toolkit, partial(obeys_visible_devices, root)
        )
        examination = Doctor(root, machine.vendors, config, options, needs, daemonsets, ask)
        results = examination.run(timeout)
        if not is_passive and is_agent_running(root):
            results = list(map(agent.without_answer, results))
        return report.describe(root, findings + results, machine.simulated)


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
