"""`gpunode driver`."""

from pathlib import Path

import click

from gpunode.base.errors import GpunodeError
from gpunode.base.root import Root
from gpunode.cli.options import FILE, dry_run_option, json_option, spelled

VERSION_END = r"(\.[0-9]+)*(-[A-Za-z0-9.+~]+)?"
DRIVER_VERSION = spelled(
    rf"([0-9]:)?[0-9]{{3}}{VERSION_END}", "a branch such as 550, or a version such as 550.163.01"
)
TOOLKIT_VERSION = spelled(rf"[0-9]+{VERSION_END}", "a version such as 1.17 or 1.17.8")
# apt takes a last + or - for an order to install or remove.
PACKAGE = spelled(r"[a-z0-9][a-z0-9+.-]*[a-z0-9]", "a package's name, without a version")


@click.group()
def driver() -> None:
    """Install NVIDIA's driver."""


@driver.command()
@click.option(
    "--version",
    type=DRIVER_VERSION,
    required=True,
    metavar="VERSION",
    help="An exact version, or its start, such as a branch.",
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
@dry_run_option
@json_option
@click.pass_obj
def install(
    root: Root,
    version: str,
    source: str,
    flavour: str,
    fabric_manager: str,
    toolkit_version: str | None,
    packages: tuple[str, ...],
    repositories: tuple[str, ...],
    key_files: tuple[Path, ...],
    force: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Install one version of the driver in one transaction, and hold it. Never reboots."""
    from gpunode.cli.changing import change_host
    from gpunode.hardware.nvidia.generations import Flavour
    from gpunode.hardware.nvidia.install.installer import install_driver
    from gpunode.hardware.nvidia.install.request import Request, Source
    from gpunode.host.apt.keys import read_key
    from gpunode.host.apt.sources import parse_repository

    if key_files and not repositories:
        raise click.UsageError("--repository-key needs a --repository to go with it")
    try:
        request = Request(
            version=version,
            source=Source(source),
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
    return change_host(root, lambda: install_driver(root, request, dry_run), dry_run, as_json)
