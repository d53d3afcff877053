"""Changes that the runtime has not yet been seen to survive, and how to take them back.

The file is under /run: a reboot restarts the runtime, and so settles what is written here.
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
    """A file's text (None: absent), and its entry among the originals (None: not ours)."""

    text: str | None
    record: Original | None


@dataclass(frozen=True)
class Step:
    before: FileState
    after: FileState

    @property
    def changes_text(self) -> bool:
        return self.before.text != self.after.text


@dataclass(frozen=True)
class Journal:
    # Of the daemon that was running when the files changed.
    incarnation: str | None
    serves_cri: bool
    steps: Mapping[str, Step]


def load_journal(root: Root) -> Journal | None:
    try:
        return _file(root).load()
    except StateFileError as error:
        raise GpunodeError(
            f"{JOURNAL_FILE} is damaged ({error.cause}). "
            "Delete it, and restart the container runtime."
        ) from None


def save_journal(root: Root, journal: Journal | None) -> None:
    if journal is None:
        _file(root).delete()
    else:
        _file(root).save(journal)


def _file(root: Root) -> StateFile[Journal]:
    # The file is private, since a configuration may hold a password.
    return StateFile(root.path(JOURNAL_FILE), Journal, format=None, mode=0o600)
