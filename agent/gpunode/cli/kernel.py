"""`gpunode kernel`, which loads modules, raises limits and installs kernels."""

from functools import partial

import click

from gpunode.cli.changing import change_host
from gpunode.cli.options import (
    PACKAGE,
    download_only_option,
    dry_run_option,
    json_option,
    text_matching,
)
from gpunode.host.apt.transaction import InstallMode
from gpunode.host.changes import Changes
from gpunode.host.kernel_packages import install_kernel
from gpunode.host.tuning import apply
from gpunode.host.tuning.boot_modules import DEFAULT_MODULES
from gpunode.host.tuning.plan import MinimumLimits
from gpunode.kubelet.discovery import find_kubelet
from gpunode.util.root import Root
from gpunode.vendors.registry import container_toolkit, real_vendors

# The kernel stores these limits in an int, and rounds the limit on open files down to this value.
LIMIT = click.IntRange(1, 2147483584)
MODULE = text_matching(r"\w[\w-]{0,55}", "a module's name, such as br_netfilter")
UNIT = text_matching(r"\w[\w.@:-]{0,200}", "a unit's name, such as containerd.service")
floor_option = partial(click.option, type=LIMIT, metavar="N", show_default=True)


@click.group()
def kernel() -> None:
    """Load modules, raise limits, and install a kernel."""


@kernel.command()
@click.option(
    "--module", "modules", type=MODULE, multiple=True, metavar="NAME", help="Also load this module."
)
@click.option("--no-usual-modules", is_flag=True, help="Load only the GPUs' modules and --module.")
@click.option("--peermem", is_flag=True, help="Load nvidia-peermem, for legacy GPUDirect RDMA.")
@floor_option(
    "--inotify-instances", default=MinimumLimits.inotify_instances, help="Minimum for each user."
)
@floor_option(
    "--inotify-watches", default=MinimumLimits.inotify_watches, help="Minimum for each user."
)
@floor_option("--open-files", default=MinimumLimits.open_files, help="The units' soft limit.")
@floor_option(
    "--open-files-hard", default=MinimumLimits.open_files_hard, help="The units' hard limit."
)
@click.option(
    "--unit",
    "units",
    type=UNIT,
    multiple=True,
    metavar="UNIT",
    help="Also raise this unit's limit on open files.",
)
@dry_run_option
@json_option
@click.pass_obj
def configure(
    root: Root,
    /,
    modules: tuple[str, ...],
    no_usual_modules: bool,
    peermem: bool,
    units: tuple[str, ...],
    dry_run: bool,
    as_json: bool,
    **limits: int,
) -> int:
    """Load the modules that GPUs and Kubernetes need, and raise limits. No limit is lowered."""

    floors = MinimumLimits(**limits)
    if floors.open_files > floors.open_files_hard:
        raise click.UsageError(f"--open-files is above the hard limit, {floors.open_files_hard}")
    change = partial(
        apply.configure,
        root,
        modules=modules if no_usual_modules else DEFAULT_MODULES + modules,
        gpu_modules=[
            name for vendor in real_vendors(root) for name in vendor.admin.wanted_modules(peermem)
        ],
        floors=floors,
        more_units=[
            find_kubelet(root).unit or "kubelet.service",
            *(f"{unit.removesuffix('.service')}.service" for unit in units),
        ],
        reload_hazard=container_toolkit(root).reload_hazard,
        dry_run=dry_run,
    )
    return change_host(root, change, dry_run, as_json)


@kernel.command()
@dry_run_option
@json_option
@click.pass_obj
def revert(root: Root, dry_run: bool, as_json: bool) -> int:
    """Remove the files that `configure` wrote."""

    change = partial(apply.revert, root, container_toolkit(root).reload_hazard, dry_run)
    return change_host(root, change, dry_run, as_json)


@kernel.command()
@click.argument("packages", type=PACKAGE, nargs=-1, metavar="[PACKAGE]...")
@download_only_option
@dry_run_option
@json_option
@click.pass_obj
def install(
    root: Root, packages: tuple[str, ...], download_only: bool, dry_run: bool, as_json: bool
) -> int:
    """Install or upgrade kernel packages, with their headers for DKMS. Never reboots."""

    def change() -> Changes:
        mode = InstallMode(dry_run, download_only)
        changes = install_kernel(root, packages, mode)
        for vendor in real_vendors(root):
            if install_extras := vendor.kernel_extras_installer:
                # Until the kernel is installed, its extra modules list it again as a dependency.
                actions = changes.actions + install_extras(packages, mode)
                changes.actions = list(dict.fromkeys(actions))
        return changes

    return change_host(root, change, dry_run, as_json)
