"""`gpunode driver`, which installs the GPUs' drivers."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import click

from gpunode.cli.changing import agent_pause, change_host, report_changes
from gpunode.cli.options import (
    FILE,
    PACKAGE,
    download_only_option,
    dry_run_option,
    json_option,
    text_matching,
)
from gpunode.host.apt.keys import read_key
from gpunode.host.apt.sources import parse_repository
from gpunode.host.apt.transaction import InstallMode
from gpunode.host.changes import Changes
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.vendors.installation import choose_installers, install_drivers, wait_until_idle
from gpunode.vendors.interface import DriverOptions
from gpunode.vendors.registry import real_vendors

VERSION_END = r"(\.[0-9]+)*(-[A-Za-z0-9.+~]+)?"
DRIVER_VERSION = text_matching(
    rf"([0-9]:)?[0-9]{{3}}{VERSION_END}", "a branch such as 550, or a version such as 550.163.01"
)
TOOLKIT_VERSION = text_matching(rf"[0-9]+{VERSION_END}", "a version such as 1.17 or 1.17.8")


@click.group()
def driver() -> None:
    """Install the GPUs' driver."""


@driver.command()
@click.option(
    "--version",
    type=DRIVER_VERSION,
    metavar="VERSION",
    help="For NVIDIA: an exact version, or its start, such as a branch.",
)
@click.option(
    "--source",
    type=click.Choice(["distribution", "nvidia"]),
    default="distribution",
    show_default=True,
    help="Use the distribution's package names, or NVIDIA's.",
)
@click.option(
    "--flavour",
    type=click.Choice(["auto", "open", "proprietary"]),
    default="auto",
    show_default=True,
    help="Which of NVIDIA's kernel modules to install. With auto, the GPUs decide.",
)
@click.option(
    "--fabric-manager",
    type=click.Choice(["auto", "yes", "no"]),
    default="auto",
    show_default=True,
    help="Whether to install Fabric Manager. With auto, it is installed if there are NVSwitches.",
)
@click.option(
    "--toolkit-version",
    type=TOOLKIT_VERSION,
    metavar="VERSION",
    help="Install the container toolkit too.",
)
@click.option(
    "--package",
    "packages",
    type=PACKAGE,
    multiple=True,
    metavar="NAME",
    help="Use these packages for the module, libraries and tools. Repeatable.",
)
@click.option(
    "--amd-package",
    "amd_packages",
    type=PACKAGE,
    multiple=True,
    metavar="NAME",
    help="For AMD: use these packages instead of the distribution's. Repeatable.",
)
@click.option(
    "--repository",
    "repositories",
    multiple=True,
    metavar="'URI SUITE [COMPONENT...]'",
    help="Add this repository. Repeatable.",
)
@click.option(
    "--repository-key",
    "key_files",
    type=FILE,
    multiple=True,
    metavar="FILE",
    help="Trust this key for the added repositories. Repeatable.",
)
@click.option("--force", is_flag=True, help="Replace the driver even while the GPUs are in use.")
@download_only_option
@dry_run_option
@json_option
@click.pass_obj
def install(
    root: Root,
    /,
    repositories: tuple[str, ...],
    key_files: tuple[Path, ...],
    download_only: bool,
    dry_run: bool,
    as_json: bool,
    **other_options: Any,
) -> int:
    """Install NVIDIA's driver at a held version, and any missing part of amdgpu. Never reboots."""
    if key_files and not repositories:
        raise click.UsageError("--repository-key needs a --repository to go with it")
    try:
        options = DriverOptions(
            repositories=tuple(map(parse_repository, dict.fromkeys(repositories))),
            keys=tuple(map(read_key, key_files)),
            **other_options,
        )
        installers = choose_installers(real_vendors(root), options, _warn)
    except GpunodeError as error:
        raise click.UsageError(str(error)) from None
    mode = InstallMode(dry_run, download_only)
    change = partial(install_drivers, installers, agent_pause(root), mode)
    return change_host(root, change, dry_run, as_json)


def _warn(warning: str) -> None:
    """Prints a warning at once, since the report comes only after the changes."""
    click.echo(f"warning: {warning}", err=True)


@driver.command("wait-idle")
@click.option("--timeout", type=click.IntRange(0), default=60, metavar="SECONDS", show_default=True)
@json_option
@click.pass_obj
def wait_idle(root: Root, timeout: int, as_json: bool) -> int:
    """Wait until no job has a GPU open, then name the daemons that still do. Needs root."""

    if root.is_real and os.geteuid():
        raise GpunodeError("only root can see other users' processes: use sudo")
    notes = wait_until_idle(real_vendors(root), timeout)
    return report_changes(Changes(notes=notes), False, as_json)
