"""`gpunode runtime`, which configures the container runtime."""

import contextlib
import os
from functools import partial
from pathlib import Path

import click

from gpunode.cli.changing import change_host
from gpunode.cli.options import FILE, dry_run_option, json_option
from gpunode.config.settings import load_config
from gpunode.runtime.configure import configure as configure_runtime
from gpunode.runtime.discovery import RuntimeOverrides
from gpunode.runtime.revert import revert as revert_runtime
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.vendors.registry import container_toolkit, injection_configs, real_vendors

no_restart_option = click.option(
    "--no-restart", is_flag=True, help="Leave the runtime's restart to a later run."
)


@click.group()
def runtime() -> None:
    """Set up the container runtime for GPUs, or undo that."""


@runtime.command()
@click.option("--config", type=FILE, metavar="FILE", help="containerd's main configuration file.")
@click.option("--service", metavar="UNIT", help="The runtime's systemd unit.")
@click.option("--socket", metavar="PATH", help="The runtime's socket.")
@click.option("--set-default", is_flag=True, help="Make nvidia the default handler.")
@click.option(
    "--agent-config",
    type=FILE,
    metavar="FILE",
    help="The agent's next configuration. k0s before 1.36 gets CDI only if a strategy needs it.",
)
@no_restart_option
@dry_run_option
@json_option
@click.pass_obj
def configure(
    root: Root,
    config: Path | None,
    service: str | None,
    socket: str | None,
    set_default: bool,
    agent_config: Path | None,
    no_restart: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Enable CRI and CDI, and add the nvidia handler if its program is installed.

    The runtime that kubelet uses is found without --config, --service and --socket. It is
    restarted only if a file changed, and the change is rolled back if CRI does not come back.
    """

    overrides = RuntimeOverrides(
        config=_absolute(config) if config else None,
        service=service.removesuffix(".service") + ".service" if service else None,
        socket=_absolute(socket.removeprefix("unix://")) if socket else None,
    )
    return change_host(
        root,
        lambda: configure_runtime(
            root,
            container_toolkit(root).handler,
            overrides,
            set_default=set_default,
            may_restart=not no_restart,
            dry_run=dry_run,
            needs_cdi=partial(_needs_cdi, root, agent_config),
        ),
        dry_run,
        as_json,
    )


@runtime.command()
@no_restart_option
@dry_run_option
@json_option
@click.pass_obj
def revert(root: Root, no_restart: bool, dry_run: bool, as_json: bool) -> int:
    """Undo what `configure` changed, and keep what others have changed since."""

    return change_host(
        root,
        lambda: revert_runtime(root, may_restart=not no_restart, dry_run=dry_run),
        dry_run,
        as_json,
    )


def _needs_cdi(root: Root, next_file: Path | None) -> bool:
    """Returns whether a strategy needs CDI, in the agent's current config or in its next one."""

    configs = [load_config(root, next_file)]
    if next_file:
        with contextlib.suppress(GpunodeError):  # The next file may be what corrects this one.
            configs.append(load_config(root, None))
    vendors = real_vendors(root)
    return any(
        injection.needs_cdi
        for config in configs
        for injection in injection_configs(vendors, config)
    )


def _absolute(path: Path | str) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (resolve() would follow symlinks out of the root)
