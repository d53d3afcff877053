"""The `gpunode gpu-check` command."""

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
    from gpunode.gpucheck.run import CheckRun
    from gpunode.gpucheck.target import Target

EXIT_CODES = {
    "ok": exits.OK,
    "warning": exits.WARNING,
    "fault": exits.FAULT,
    "unchecked": exits.COULD_NOT_CHECK,
}
# TMPDIR is used only if neither is writable, since it may be too long for the path of a socket.
SCRATCH_PARENTS = ("/tmp", "/dev/shm")


@click.command("gpu-check")
@click.option(
    "--output",
    "-o",
    type=FILE,
    metavar="DIRECTORY",
    help="Write the report to this new directory. The default is gpu-check-TIME.",
)
@click.option("--profile", help="Check a simulated host: a built-in simulator profile or a file.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 3600),
    default=120,
    metavar="SECONDS",
    show_default=True,
    help="The time limit for each step.",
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
    from gpunode.gpucheck.run import CheckRun
    from gpunode.gpucheck.target import choose_target
    from gpunode.util.clock import Clock

    clock = Clock()
    started_at = clock.wall_time()
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(started_at))
    output = output or Path(f"gpu-check-{moment}")
    place = next((path for path in SCRATCH_PARENTS if os.access(path, os.W_OK)), None)
    with tempfile.TemporaryDirectory(prefix="gpunode-", dir=place) as scratch:
        try:
            target = choose_target(root, profile, Path(scratch, "host"))
        except GpunodeError as error:
            raise click.BadParameter(str(error), param_hint="--profile") from None
        try:
            output.mkdir()
        except OSError as error:
            message = f"{describe(error)}. Name a new directory in a writable place."
            raise click.BadParameter(message, param_hint="--output") from None
        obstacle = _confine(target)
        run = CheckRun(target, Path(scratch), timeout, clock)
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


def _confine(target: "Target") -> str | None:
    """Restricts this process and its children. Returns why no driver may be used, if so."""
    from gpunode.cli.machine import open_machine
    from gpunode.config.settings import Config
    from gpunode.util.clock import Clock

    if obstacle := target.confine():
        return obstacle
    # Opening the GPUs would block the reset or upgrade for which the agent was paused.
    if not target.is_simulated and open_machine(target.root, Config()).maintenance(Clock()):
        return "gpunode is paused, so the driver was not used. Run `gpunode resume` first"
    return None


async def _until_signalled(run: "CheckRun", obstacle: str | None) -> None:
    """Runs the checks. A signal cancels them cleanly, so that no process or file is left behind."""
    import asyncio

    from gpunode.util.tasks import first_of

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await first_of(run.check(obstacle), stop.wait())
    if stop.is_set():
        raise click.Abort
