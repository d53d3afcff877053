"""The entry point. It imports only the command that is run, so that each starts quickly."""

import sys
from collections import UserDict
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from gpunode import __version__
from gpunode.cli import exits
from gpunode.daemon.control.client import AgentUnreachableError
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root

COMMANDS_BY_MODULE = {
    "service": ("run", "prepare"),
    "queries": ("status", "labels"),
    "who": ("who",),
    "health": ("explain", "events", "quarantine", "release", "pause", "resume"),
    "bundle": ("bundle",),
    "doctor": ("doctor", "checkup", "compare"),
    "migration": ("diff", "adopt"),
    "config": ("config",),
    "driver": ("driver",),
    "kernel": ("kernel",),
    "mig": ("mig",),
    "node": ("node",),
    "runtime": ("runtime",),
    "fleet": ("fleet",),
    "simulation": ("demo", "capture"),
    "faults": ("simulate",),
    "gpu_check": ("gpu-check",),
}


class LazyCommands(UserDict[str, Any]):
    """Maps each command's name to its module, which is imported only when the command is used.

    That also keeps the code of the other commands out of the agent's memory.
    """

    def __getitem__(self, name: str) -> Any:
        return getattr(import_module(f"gpunode.cli.{self.data[name]}"), name.replace("-", "_"))


@click.group(
    commands=LazyCommands(
        {name: module for module, names in COMMANDS_BY_MODULE.items() for name in names}
    ),
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 fine, 1 warning, 2 fault, 3 could not check, 64 wrong usage.",
)
@click.version_option(__version__, message="gpunode %(version)s")
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default="/",
    envvar="GPUNODE_ROOT",
    help="Look for every host path under this directory.",
)
@click.pass_context
def gpunode(context: click.Context, root: Path) -> None:
    """Make this host's GPUs available to Kubernetes: device plugin, node labels and metrics."""
    context.obj = Root(root)


def main(*arguments: str) -> None:
    """Runs a command and exits with its code. An expected error is printed without a traceback."""
    try:
        code = gpunode(arguments or None, prog_name="gpunode", standalone_mode=False)
    except click.UsageError as error:
        error.show()
        code = exits.WRONG_USAGE
    except click.Abort:
        code = exits.INTERRUPTED
    except (GpunodeError, OSError) as error:
        click.echo(f"gpunode: {describe(error)}", err=True)
        code = exits.COULD_NOT_CHECK if isinstance(error, AgentUnreachableError) else exits.FAULT
    sys.exit(code)
