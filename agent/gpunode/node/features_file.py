"""Writes the labels to a file in the features.d directory of node-feature-discovery (NFD)."""

import posixpath
from collections.abc import Mapping
from functools import partial

from gpunode.config.profile import LabelsConfig
from gpunode.model import Problem, Severity, Snapshot, Status, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.files import make_public_directory, write_atomically
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of, in_thread

HEADING = "# Written by gpunode."
RESYNC_INTERVAL = 60


def write_features(root: Root, path: str, labels: Mapping[str, str], remove_others: bool) -> None:
    """Writes the labels, and keeps the file's other labels unless `remove_others`. Raises OSError.

    The temporary file's name starts with a dot, so NFD ignores it.
    """
    current = root.read(path) or ""
    if not remove_others and current.startswith(HEADING):
        labels = {**dict(line.partition("=")[::2] for line in current.splitlines()[1:]), **labels}
    text = "\n".join([HEADING, *(f"{key}={value}" for key, value in sorted(labels.items()))])
    if text != current:
        make_public_directory(root.path(path).parent)
        write_atomically(root.path(path), f"{text}\n")


def our_files(root: Root, *paths: str | None) -> list[str]:
    """Returns the files that gpunode wrote, among these paths and in NFD's directory."""
    directory = posixpath.dirname(LabelsConfig.file)
    candidates = {*paths, *(f"{directory}/{name}" for name in root.names(directory) or ())}
    return sorted(
        path for path in candidates if path and (root.read(path) or "").startswith(HEADING)
    )


async def sync_features_file(root: Root, statuses: StatusStore, clock: Clock) -> None:
    """Keeps the label file up to date, which needs no API server.

    The file stays when the agent stops, so that a restart removes no label.
    """
    path: str | None = None
    while True:
        snapshot = (await statuses.until(lambda status: status.snapshot.is_complete)).snapshot
        try:
            await in_thread(partial(_update_files, root, path, snapshot))
        except OSError as error:
            seen = f"the label file cannot be updated: {describe(error)}"
            fix = (
                "Restart gpunode. If the file is outside node-feature-discovery's directory, "
                "first add its directory to ReadWritePaths in gpunode.service."
            )
            statuses.set_problems(
                "label file", Problem(problem_ids.NODE_FILE_FAILED, Severity.WARNING, seen, fix)
            )
        else:
            path = snapshot.label_file
            statuses.set_problems("label file")
        await first_of(statuses.until(partial(_differs, snapshot)), clock.sleep(RESYNC_INTERVAL))


def _update_files(root: Root, last_path: str | None, snapshot: Snapshot) -> None:
    if snapshot.label_file:
        write_features(root, snapshot.label_file, snapshot.labels, snapshot.is_authoritative)
    for path in our_files(root, last_path):
        if path != snapshot.label_file:
            root.path(path).unlink()


def _differs(before: Snapshot, status: Status) -> bool:
    return any(
        getattr(status.snapshot, name) != getattr(before, name)
        for name in ("label_file", "labels", "is_authoritative")
    )
