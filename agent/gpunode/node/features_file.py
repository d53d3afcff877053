"""The labels as a file in node-feature-discovery's features.d."""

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
    """Raises OSError. The file under way is a dot-file, which NFD passes over."""
    current = root.read(path) or ""
    if not remove_others and current.startswith(HEADING):
        labels = {**dict(line.partition("=")[::2] for line in current.splitlines()[1:]), **labels}
    text = "\n".join([HEADING, *(f"{key}={value}" for key, value in sorted(labels.items()))])
    if text != current:
        make_public_directory(root.path(path).parent)
        write_atomically(root.path(path), f"{text}\n")


def our_files(root: Root, *paths: str | None) -> list[str]:
    """Among these, and in NFD's directory."""
    directory = posixpath.dirname(LabelsConfig.file)
    places = {*paths, *(f"{directory}/{name}" for name in root.names(directory) or ())}
    return sorted(each for each in places if each and (root.read(each) or "").startswith(HEADING))


async def keep_features(root: Root, statuses: StatusStore, clock: Clock) -> None:
    """Needs no API server. The file outlasts the agent, so that a restart drops no label."""
    path: str | None = None
    while True:
        snapshot = (await statuses.until(lambda status: status.snapshot.complete)).snapshot
        try:
            await in_thread(partial(_bring_into_line, root, path, snapshot))
        except OSError as error:
            seen = f"the labels' file is not up to date: {describe(error)}"
            fix = "Restart gpunode. A directory other than NFD's needs ReadWritePaths in its unit."
            statuses.set_problems(
                "label file", Problem(problem_ids.NODE_FILE_FAILED, Severity.WARNING, seen, fix)
            )
        else:
            path = snapshot.label_file
            statuses.set_problems("label file")
        await first_of(statuses.until(partial(_differs, snapshot)), clock.sleep(RESYNC_INTERVAL))


def _bring_into_line(root: Root, last_path: str | None, snapshot: Snapshot) -> None:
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
