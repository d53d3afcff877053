"""`gpunode mig`."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpunode.cli.options import FILE, config_option, dry_run_option, json_option
from gpunode.host.changes import Changes
from gpunode.model import problem_ids
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import listed

if TYPE_CHECKING:
    from gpunode.config.settings import Config
    from gpunode.daemon.machine import Machine
    from gpunode.vendors.nvidia.mig.change import MigPlan, Repartition

file_argument = click.argument("file", type=FILE, required=False)
layout_argument = click.argument("layout", required=False)


@click.group()
def mig() -> None:
    """Divide NVIDIA GPUs, by a LAYOUT in mig-parted's FILE or else by the stored one."""


@mig.command()
@file_argument
@layout_argument
@config_option
@json_option
@click.pass_obj
def plan(
    root: Root, file: Path | None, layout: str | None, config_file: Path | None, as_json: bool
) -> int:
    """Show which GPUs would change, and the pods on them."""
    from gpunode.cli.changing import report_changes

    planned = _plan(_open(root, config_file), file, layout)
    changes, pods = planned.changes(), planned.pods(partial(_pods_on, root))
    changes.warnings += _uncleared_faults(root, config_file, planned)
    changes.warnings += [f"These pods are in the way: {listed(pods)}."] if pods else []
    return report_changes(changes, True, as_json, pods=pods)


@mig.command()
@file_argument
@layout_argument
@config_option
@dry_run_option
@json_option
@click.pass_obj
def apply(
    root: Root,
    file: Path | None,
    layout: str | None,
    config_file: Path | None,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Divide the GPUs that differ, now and at each boot. Refuses those that are in use."""
    from gpunode.cli.changing import agent_pause, change_host

    def change() -> Changes:
        repartition, pause = _open(root, config_file), agent_pause(root)
        planned = _plan(repartition, file, layout)
        changes = repartition.apply(planned, partial(_pods_on, root), pause.held(), dry_run)
        if not dry_run and not planned.changing:
            pause.end_abandoned()
        changes.warnings += _uncleared_faults(root, config_file, planned)
        return changes

    return change_host(root, change, dry_run, as_json)


@mig.command()
@config_option
@dry_run_option
@json_option
@click.pass_obj
def keep(root: Root, config_file: Path | None, dry_run: bool, as_json: bool) -> int:
    """Restore at each boot the slices that are there now."""
    from gpunode.cli.changing import change_host

    return change_host(root, partial(_open(root, config_file).keep, dry_run), dry_run, as_json)


def repartition_of(machine: "Machine", config: "Config") -> "Repartition":
    from gpunode.health.rules import Rules
    from gpunode.vendors.nvidia.mig.change import Repartition
    from gpunode.vendors.nvidia.vendor import Nvidia

    [nvidia] = (vendor for vendor in machine.vendors if isinstance(vendor, Nvidia))
    rules = Rules((rule for v in machine.vendors for rule in v.source.rules), config.health.rules)
    needs_fabric = rules[problem_ids.FABRIC_NOT_READY].withdraws
    return Repartition(nvidia.root, nvidia.worker_command, needs_fabric=needs_fabric)


def _open(root: Root, config_file: Path | None) -> "Repartition":
    from gpunode.cli.machine import load_config_in_force, open_machine

    config = load_config_in_force(root, config_file)
    return repartition_of(open_machine(root, config, dry_run=True), config)


def _plan(repartition: "Repartition", file: Path | None, layout: str | None) -> "MigPlan":
    from gpunode.config.mig import read_layout

    return repartition.plan(read_layout(file, layout) if file else None)


def _uncleared_faults(root: Root, config_file: Path | None, planned: "MigPlan") -> list[str]:
    """Returns a warning for each GPU that changes and has a fault which a new layout leaves."""
    from gpunode.cli.machine import load_config_in_force, open_machine
    from gpunode.model import Withdrawal

    machine = open_machine(root, load_config_in_force(root, config_file), dry_run=True)
    entries = {record.id: record.entries for record in machine.store.peek().records}
    lasting = (Withdrawal.UNTIL_PROOF, Withdrawal.UNTIL_RELEASE)
    warnings = []
    for gpu in planned.changing:
        own = entries.get(gpu.uuid, ())
        if codes := sorted({e.code for e in own if e.withdrawal in lasting and not e.proof}):
            warnings.append(
                f"GPU {gpu.index} is withdrawn for {listed(codes)}, which a new layout does not "
                f"clear. `gpunode explain {gpu.address}` says what does."
            )
    return warnings


def _pods_on(root: Root, hardware_ids: Collection[str]) -> set[str]:
    import asyncio

    from gpunode.kubelet.allocations import AllocationTracker
    from gpunode.model import Certainty
    from gpunode.util.clock import Clock

    view = asyncio.run(AllocationTracker(root, Clock()).in_use())
    if view.certainty is not Certainty.COMPLETE:
        raise GpunodeError("kubelet does not say which GPUs its pods hold: see whether it runs")
    return {each.owner for each in view.allocations if each.hardware_ids_among(hardware_ids)}
