"""Writes the settings that `gpunode adopt` has found, and undoes that if they do not match."""

from collections.abc import Callable
from typing import Any

import yaml

from gpunode.config.settings import ADOPTED_FILE
from gpunode.host.changes import Changes, FileChange
from gpunode.util.errors import GpunodeError
from gpunode.util.files import read_exactly, write_atomically
from gpunode.util.root import Root
from gpunode.util.text import listed

HEADING = "# Written by `gpunode adopt` to match the previous plugin. config.yaml overrides it.\n"


def write_adopted_file(
    root: Root, preview: Callable[[], Any], reload: Callable[[], object], dry_run: bool
) -> Changes:
    """Makes the agent advertise the old plugin's device IDs, or raises and changes nothing.

    `preview` returns the agent's report for `gpunode diff`, and `reload` makes the agent read its
    configuration again.
    """
    report = preview()
    if report["fits"]:
        return Changes()
    if report["adoption"] is None:
        raise GpunodeError(
            f"no settings would advertise the same device IDs: {listed(report['obstacles'])}"
        )
    path, settings = root.path(ADOPTED_FILE), yaml.safe_dump(report["adoption"], sort_keys=False)
    change = FileChange(ADOPTED_FILE, read_exactly(path), HEADING + settings)
    if dry_run:
        return Changes([change])

    write_atomically(path, HEADING + settings)
    try:
        reload()
        if not preview()["fits"]:
            raise GpunodeError(
                f"{listed(report['obstacles'])}. The pools or naming settings in the "
                f"configuration prevent a match. Remove them, or change them to:\n{settings}"
            )
    except BaseException as cause:
        if change.before is None:
            path.unlink()
        else:
            write_atomically(path, change.before)
        try:
            reload()
        except GpunodeError as error:
            raise GpunodeError(
                f"{cause}\n{ADOPTED_FILE} is as it was before, but the agent has not read it "
                f"again: {error}. If the agent is running, run `gpunode config reload`."
            ) from cause
        raise
    return Changes([change])
