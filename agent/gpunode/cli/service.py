"""The commands that the systemd units run.

Most imports are inside the commands, so that `run` ignores SIGHUP before the slow ones, and so that
neither command loads what only the other needs.
"""

import contextlib
import signal
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpunode.cli.options import config_option, dry_run_option
from gpunode.config.settings import Config
from gpunode.host.locks import command_changing_gpus
from gpunode.util.errors import GpunodeError
from gpunode.util.files import make_public_directory
from gpunode.util.root import Root

if TYPE_CHECKING:
    from gpunode.daemon.machine import Machine


@click.command()
@config_option
@click.pass_obj
def run(root: Root, config_file: Path | None) -> None:
    """Run the agent in the foreground."""
    # A reload that comes before the agent listens for it must not end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # systemd sends this for a restart, and would take a KeyboardInterrupt's exit for a failure.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    # httpx would otherwise import its own command line, with rich and pygments, which is never
    # used.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]

    import asyncio
    import gc

    from gpunode.cli.machine import (
        load_checked_config,
        load_config_in_force,
        open_machine,
        simulation_needs_privileges,
    )
    from gpunode.daemon.agent import Agent
    from gpunode.daemon.logs import set_log_level, start_logging
    from gpunode.daemon.preparation import run_prepare_unit
    from gpunode.daemon.startup import hold_agent_lock, keep_lock
    from gpunode.daemon.systemd import Notifier, is_confined
    from gpunode.util.clock import Clock
    from gpunode.util.tasks import first_of

    start_logging()
    notifier, clock = Notifier(), Clock()
    load = partial(load_checked_config, root, config_file)
    try:
        config = load_config_in_force(root, config_file)
        set_log_level(config.log_level)
        # systemd runs gpunode-prepare only before the agent's first start in a boot, and
        # `simulate` may have changed since then.
        if is_confined() and simulation_needs_privileges(root, config):
            run_prepare_unit()
        with hold_agent_lock(open_machine(root, config, dry_run=True), notifier, clock) as lock:
            agent = Agent(open_machine(root, config), config, load, notifier, clock)
            # Everything loaded so far stays in use, and a garbage collection that scanned it would
            # delay a pod's admission.
            gc.freeze()
            asyncio.run(first_of(agent.run_until_signalled(), keep_lock(lock, clock)))
    except GpunodeError as error:
        notifier.send(f"STATUS={error}")
        raise


@click.command()
@config_option
@dry_run_option
@click.option("--labels-only", is_flag=True, help="Only create the label file's directory.")
@click.pass_obj
def prepare(root: Root, config_file: Path | None, dry_run: bool, labels_only: bool) -> None:
    """Load GPU modules, create device nodes, and restore the MIG layout after a boot."""
    from gpunode.cli.machine import load_config_in_force, open_machine
    from gpunode.util.clock import Clock

    try:
        config = load_config_in_force(root, config_file)
    except GpunodeError as error:
        # A running agent survives an invalid config file, and still needs its device nodes.
        click.echo(f"{error}\nContinuing with the defaults.", err=True)
        config = Config()

    _create_label_directories(root, config, dry_run)
    if labels_only:
        return
    machine = open_machine(root, config, dry_run)
    # The agent may run this command at any time, and it must not load a module that is being
    # replaced. It does not wait for the other command, which may itself be waiting for the agent.
    if command := command_changing_gpus(root):
        click.echo(f"nothing is done while {command} is changing the GPUs")
        return
    if machine.maintenance(Clock()):
        click.echo("nothing is done while gpunode is paused: see `gpunode resume`")
        return
    is_unchanged = True
    for change in _prepare(root, machine, config, dry_run):
        click.echo(f"{'would' if dry_run else 'done:'} {change}")
        is_unchanged = False
    if is_unchanged:
        click.echo("nothing to do")


def _prepare(root: Root, machine: "Machine", config: Config, dry_run: bool) -> Iterator[str]:
    from gpunode.cli.changing import agent_pause, lock_host
    from gpunode.cli.machine import partitioners

    for vendor in machine.vendors:
        yield from vendor.admin.prepare(dry_run)
    # In shadow mode, another program may be managing the partitions.
    if config.shadow:
        return
    for partitioner in partitioners(root, machine, config).values():
        changes = partitioner.restore(lock_host(machine.root), agent_pause(machine.root), dry_run)
        yield from changes.actions
        for warning in changes.warnings:
            click.echo(warning, err=True)


def _create_label_directories(root: Root, config: Config, dry_run: bool) -> None:
    """Creates the directory of each label file.

    The agent's unit can make a directory writable only if it exists when the unit starts.
    """
    for profile in (config.base_profile, *config.profiles.values()):
        if profile.labels.output == "file" and not dry_run:
            with contextlib.suppress(OSError):  # The agent reports the failure.
                make_public_directory(root.path(profile.labels.file).parent)
