"""`gpunode mig`, which partitions NVIDIA GPUs."""

from functools import partial
from pathlib import Path

import click

from gpunode.cli.changing import agent_pause, change_host, report_changes
from gpunode.cli.machine import load_config_in_force, open_machine, partitioners
from gpunode.cli.options import FILE, config_option, dry_run_option, json_option
from gpunode.host.changes import Changes
from gpunode.util.root import Root
from gpunode.vendors.interface import Partitioner

file_argument = click.argument("file", type=FILE, required=False)
layout_argument = click.argument("layout", required=False)


@click.group()
def mig() -> None:
    """Partition NVIDIA GPUs by a LAYOUT in a mig-parted FILE, or by the stored layout."""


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

    changes, pods = _partitioner(root, config_file).plan(file, layout)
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
    """Partition the GPUs that differ, now and at each boot. Refuses if one of them is in use."""

    def change() -> Changes:
        return _partitioner(root, config_file).apply(file, layout, agent_pause(root), dry_run)

    return change_host(root, change, dry_run, as_json)


@mig.command()
@config_option
@dry_run_option
@json_option
@click.pass_obj
def keep(root: Root, config_file: Path | None, dry_run: bool, as_json: bool) -> int:
    """Store the current MIG devices, so that they are restored at each boot."""

    change = partial(_partitioner(root, config_file).keep, dry_run)
    return change_host(root, change, dry_run, as_json)


def _partitioner(root: Root, config_file: Path | None) -> Partitioner:
    config = load_config_in_force(root, config_file)
    return partitioners(root, open_machine(root, config, dry_run=True), config)["nvidia"]
