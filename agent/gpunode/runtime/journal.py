"""The runtime journal: file changes that still await a successful restart, and how to undo them.

The file is in /run because a reboot restarts the runtime, after which the journal is obsolete.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from gpunode.host.originals import Original
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.state_file import StateFile, StateFileError

JOURNAL_FILE = "/run/gpunode-runtime-restart.json"


@dataclass(frozen=True)
class FileState:
    """A file's text and its saved original.

    `text` is None if the file is absent, and `record` is None if gpunode has not changed it.
    """

    text: str | None
    record: Original | None


@dataclass(frozen=True)
class FileStep:
    """A change to one file."""

    before: FileState
    after: FileState

    @property
    def changes_text(self) -> bool:
        return self.before.text != self.after.text


@dataclass(frozen=True)
class RuntimeJournal:
    """The changes made since the runtime last started successfully, by path."""

    # Identifies the daemon that was running when the files changed.
    socket_identity: str | None
    # Whether the new configuration has CRI enabled.
    serves_cri: bool
    steps: Mapping[str, FileStep]


def load_journal(root: Root) -> RuntimeJournal | None:
    try:
        return _file(root).load()
    except StateFileError as error:
        raise GpunodeError(
            f"{JOURNAL_FILE} is damaged ({error.cause}). "
            "Delete it, and restart the container runtime."
        ) from None


def save_journal(root: Root, journal: RuntimeJournal | None) -> None:
    """Saves the journal, or deletes it if it is None."""
    if journal is None:
        _file(root).delete()
    else:
        _file(root).save(journal)


def _file(root: Root) -> StateFile[RuntimeJournal]:
    # The file is private, since a configuration may hold a password.
    names = {"socket_identity": "incarnation"}
    path = root.path(JOURNAL_FILE)
    return StateFile(path, RuntimeJournal, format=None, mode=0o600, stored_names=names)
