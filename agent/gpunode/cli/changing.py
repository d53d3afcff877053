"""Locking and reporting for the commands that change a host."""

import contextlib
import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager

import click

from gpunode.cli import exits
from gpunode.daemon.pausing import AgentPause
from gpunode.host.changes import Changes
from gpunode.host.locks import host_lock
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import printable


def change_host(root: Root, change: Callable[[], Changes], dry_run: bool, as_json: bool) -> int:
    """Runs `change` under the host's lock, prints what it did, and returns the exit code.

    A dry run needs neither root nor the lock.
    """
    if root.is_real and os.geteuid() and not dry_run:
        raise GpunodeError("only root may change the host: use sudo")
    with contextlib.nullcontext() if dry_run else lock_host(root):
        changes = change()
    return report_changes(changes, dry_run, as_json)


def lock_host(root: Root) -> AbstractContextManager[None]:
    """Returns the host's lock, with the running command as its owner."""
    return host_lock(root, _command_name(), _announce)


def agent_pause(root: Root) -> AgentPause:
    """Returns a pause of the agent on behalf of the running command."""
    return AgentPause(root, _command_name(), _announce)


def report_changes(changes: Changes, dry_run: bool, as_json: bool, **extra_json: object) -> int:
    """Prints the changes and returns the exit code. `extra_json` adds keys to the JSON."""
    click.echo(_as_json(changes, dry_run, extra_json) if as_json else _as_text(changes, dry_run))
    return exits.WARNING if changes.warnings else exits.OK


def _command_name() -> str:
    return click.get_current_context().command_path


def _announce(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may be gone, as after a dropped connection.
        click.echo(text, err=True)


def _as_json(changes: Changes, dry_run: bool, extra_json: dict[str, object]) -> str:
    report = {
        "changed": changes.changed,
        "dry_run": dry_run,
        "files": [
            {"path": file.path, "diff": _printable_lines(file.diff)} for file in changes.files
        ],
        "actions": changes.actions,
        "notes": changes.notes,
        "warnings": changes.warnings,
        "reboot_needed": changes.reboot_needed,
    }
    return json.dumps(report | extra_json, indent=2)


def _as_text(changes: Changes, dry_run: bool) -> str:
    lines = [file.diff for file in changes.files]
    lines += [f"{'would' if dry_run else 'done:'} {action}" for action in changes.actions]
    lines += [] if changes.changed else ["nothing to change"]
    lines += changes.notes + [f"warning: {warning}" for warning in changes.warnings]
    return _printable_lines("\n".join(lines))


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs().split("\n")))
