"""`gpunode driver`."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import click

from gpunode.cli.options import (
    FILE,
    PACKAGE,
    download_only_option,
    dry_run_option,
    json_option,
    spelled,
)
from gpunode.host.apt.transaction import InstallMode
from gpunode.host.changes import Changes
from gpunode.util.errors import GpunodeError
from gpunode.util.interrupts import deferred_interrupts
from gpunode.util.root import Root
from gpunode.util.text import listed

VERSION_END = r"(\.[0-9]+)*(-[A-Za-z0-9.+~]+)?"
DRIVER_VERSION = spelled(
    rf"([0-9]:)?[0-9]{{3}}{VERSION_END}", "a branch such as 550, or a version such as 550.163.01"
)
TOOLKIT_VERSION = spelled(rf"[0-9]+{VERSION_END}", "a version such as 1.17 or 1.17.8")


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
    help="Whose package names to use.",
)
@click.option(
    "--flavour",
    type=click.Choice(["auto", "open", "proprietary"]),
    default="auto",
    show_default=True,
    help="Which kernel module.",
)
@click.option(
    "--fabric-manager",
    type=click.Choice(["auto", "yes", "no"]),
    default="auto",
    show_default=True,
    help="With auto, where there are NVSwitches.",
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
    help="For AMD: use these, not the distribution's module and firmware. Repeatable.",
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
    version: str | None,
    source: str,
    flavour: str,
    fabric_manager: str,
    toolkit_version: str | None,
    packages: tuple[str, ...],
    amd_packages: tuple[str, ...],
    repositories: tuple[str, ...],
    key_files: tuple[Path, ...],
    force: bool,
    download_only: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Install and hold one version of NVIDIA's driver, and what amdgpu lacks. Never reboots."""
    from gpunode.cli.changing import agent_pause, change_host
    from gpunode.host.apt.keys import read_key
    from gpunode.host.apt.sources import parse_repository
    from gpunode.vendors.amd import install as amd
    from gpunode.vendors.amd.kernel import find_host_gpus
    from gpunode.vendors.amd.models import is_discrete
    from gpunode.vendors.nvidia import kernel as nvidia
    from gpunode.vendors.nvidia.generations import Flavour
    from gpunode.vendors.nvidia.install.installer import install_driver
    from gpunode.vendors.nvidia.install.request import InstallRequest, PackageSource

    has_amd = bool(amd_packages) or any(map(is_discrete, find_host_gpus(root)))
    # With no GPU at all, an image is being baked.
    has_nvidia = bool(nvidia.find_host_gpus(root)) or not has_amd
    if has_nvidia and not version:
        raise click.UsageError("NVIDIA's driver needs --version (gpunode_driver_version)")
    if key_files and not repositories:
        raise click.UsageError("--repository-key needs a --repository to go with it")
    try:
        request = InstallRequest(
            version=version or "",
            source=PackageSource(source),
            flavour=None if flavour == "auto" else Flavour(flavour),
            fabric_manager=None if fabric_manager == "auto" else fabric_manager == "yes",
            toolkit_version=toolkit_version,
            packages=packages,
            repositories=tuple(map(parse_repository, dict.fromkeys(repositories))),
            keys=tuple(map(read_key, key_files)),
            force=force,
        )
    except GpunodeError as error:
        raise click.UsageError(str(error)) from None
    stage, pause, until_done = (
        InstallMode(dry_run, download_only),
        agent_pause(root),
        contextlib.ExitStack(),
    )

    @cache  # One pause serves both vendors.
    def pause_agent() -> None:
        # A wedged driver can be replaced on the disk, and that may be what it needs.
        until_done.enter_context(pause.held(needs_closed_devices=False))
        # Ending apt halfway would leave the driver half installed.
        until_done.enter_context(deferred_interrupts())

    def change() -> Changes:
        steps = [partial(install_driver, root, request, _announce, pause_agent)] * has_nvidia
        steps += [partial(amd.install_driver, root, amd_packages, pause_agent)] * has_amd
        with until_done:
            changes = _all_or_nothing(steps, stage)
        if stage.installs:
            pause.end_abandoned()
        return changes

    return change_host(root, change, dry_run, as_json)


def _announce(warning: str) -> None:
    """Prints a warning at once, since the report comes only after the changes."""
    click.echo(f"warning: {warning}", err=True)


def _all_or_nothing(
    steps: Sequence[Callable[[InstallMode], Changes]], stage: InstallMode
) -> Changes:
    """A refusal of the second vendor's comes before the first has changed anything."""
    for step in steps[1:] if stage.installs else ():
        step(InstallMode(dry_run=True))
    return sum((step(stage) for step in steps), Changes())


@driver.command("wait-idle")
@click.option("--timeout", type=click.IntRange(0), default=60, metavar="SECONDS", show_default=True)
@json_option
@click.pass_obj
def wait_idle(root: Root, timeout: int, as_json: bool) -> int:
    """Wait until no job has the driver open, and name what else does. Needs root."""
    from gpunode.cli.changing import report_changes
    from gpunode.cli.machine import real_vendors

    if root.is_real and os.geteuid():
        raise GpunodeError("only root can see other users' processes: use sudo")
    vendors, deadline = real_vendors(root), time.monotonic() + timeout
    while jobs := listed(filter(None, (vendor.processes.jobs() for vendor in vendors))):
        if time.monotonic() >= deadline:
            raise GpunodeError(f"after {timeout} s, the GPUs are still in use by {jobs}")
        time.sleep(1)
    holders = filter(None, (vendor.processes.holders() for vendor in vendors))
    notes = [f"No job runs. The driver is held by {each}." for each in holders]
    return report_changes(Changes(notes=notes), False, as_json)
