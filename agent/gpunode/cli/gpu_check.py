"""`gpunode gpu-check`."""

import contextlib
import json
import os
import signal
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpunode.cli import exits
from gpunode.cli.options import FILE, json_option
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root

if TYPE_CHECKING:
    from gpunode.gpucheck.run import Run
    from gpunode.gpucheck.target import Target

EXIT_CODES = {
    "ok": exits.FINE,
    "warning": exits.WARNING,
    "fault": exits.FAULT,
    "unchecked": exits.COULD_NOT_CHECK,
}
# TMPDIR comes last, since it may be too long for a socket's path.
SCRATCH_PLACES = ("/tmp", "/dev/shm")


@click.command("gpu-check")
@click.option(
    "--output",
    "-o",
    type=FILE,
    metavar="DIRECTORY",
    help="Write to this new directory, not to gpu-check-TIME.",
)
@click.option("--profile", help="Check a simulated host: h100x8, t4, ..., or a file.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 3600),
    default=120,
    metavar="SECONDS",
    show_default=True,
    help="Give up on each step after this.",
)
@json_option
@click.pass_obj
def gpu_check(
    root: Root, output: Path | None, profile: str | None, timeout: int, as_json: bool
) -> int:
    """Check gpunode against this host's GPUs, nvidia-smi and libcuda. Changes nothing."""
    import asyncio

    from gpunode.cli.gpu_check_view import render_report
    from gpunode.gpucheck.output import write_files, write_new
    from gpunode.gpucheck.run import Run
    from gpunode.util.clock import Clock

    clock = Clock()
    started_at = clock.wall_time()
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(started_at))
    output = output or Path(f"gpu-check-{moment}")
    place = next((each for each in SCRATCH_PLACES if os.access(each, os.W_OK)), None)
    with tempfile.TemporaryDirectory(prefix="gpunode-", dir=place) as scratch:
        target = _choose_target(root, profile, Path(scratch, "host"))
        _create(output)
        obstacle = _confine(target)
        run = Run(target, Path(scratch), timeout, clock)
        try:
            asyncio.run(_until_signalled(run, obstacle))
        except click.Abort:
            output.rmdir()
            raise
        report = write_files(output, run, target, started_at)
    text = render_report(report)
    write_new(output / "report.txt", click.unstyle(text))
    click.echo(json.dumps(report, indent=2) if as_json else text)
    click.echo(f"\nwrote {output}", err=as_json)
    return EXIT_CODES[report["state"]]


def _create(output: Path) -> None:
    try:
        output.mkdir()
    except OSError as error:
        message = f"{describe(error)}. Name a new directory in a writable place."
        raise click.BadParameter(message, param_hint="--output") from None


def _choose_target(root: Root, profile: str | None, scratch: Path) -> "Target":
    """Returns the host, or the simulation that `profile` or else the configuration asks for."""
    from gpunode.config.settings import load_config
    from gpunode.gpucheck.target import Target
    from gpunode.sim.host import SimulatedHost
    from gpunode.sim.profile import find_profile, load_profile

    if profile is None:
        # No other setting is used, so a file that is broken or private does not matter.
        with contextlib.suppress(GpunodeError, OSError):
            profile = load_config(root).simulate
        if not profile or SimulatedHost(root.directory).is_installed:
            return Target(root.directory, is_simulated=bool(profile))
    host = SimulatedHost(scratch)
    try:
        host.install(
            load_profile(Path(profile) if Path(profile).is_file() else find_profile(profile))
        )
    except GpunodeError as error:
        raise click.BadParameter(str(error), param_hint="--profile") from None
    list(host.nvidia.admin.prepare(dry_run=False))
    return Target(scratch, is_simulated=True)


def _confine(target: "Target") -> str | None:
    """Sets this process up for all that it starts, and returns why no driver may be used."""
    from gpunode.cli.machine import open_machine
    from gpunode.config.settings import Config
    from gpunode.gpucheck import privileges
    from gpunode.util.clock import Clock

    if directory := target.uncached_directory():
        places = [str(target.root.path(directory)), os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, places))
    try:
        privileges.give_up(privileges.CAP_SYS_MODULE, privileges.CAP_MKNOD)
    except OSError as error:
        return f"NVIDIA's libraries cannot be kept from loading modules: {describe(error)}"
    # Open handles would block the reset or the upgrade that a pause is for.
    if not target.is_simulated and open_machine(target.root, Config()).maintenance(Clock()):
        return "gpunode is paused, so the driver is left alone: see `gpunode resume`"
    return None


async def _until_signalled(run: "Run", obstacle: str | None) -> None:
    """Runs the checks. A signal ends them in order, so that no process or file is left."""
    import asyncio

    from gpunode.util.tasks import first_of

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await first_of(run.check(obstacle), stop.wait())
    if stop.is_set():
        raise click.Abort
