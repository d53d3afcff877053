"""Changes that the runtime has not yet been seen to survive, and how to take them back.

The file is under /run: a reboot restarts the runtime, and so settles what is written here.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from gpunode.base.errors import GpunodeError
from gpunode.base.files import make_public_directory, read_exactly, write_atomically
from gpunode.base.root import Root
from gpunode.host.originals import Original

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
    text = read_exactly(root.path(JOURNAL_FILE))
    if text is None:
        return None
    try:
        values = json.loads(text)
        steps = {
            path: Step(_state(**step["before"]), _state(**step["after"]))
            for path, step in values["steps"].items()
        }
        return Journal(values["incarnation"], values["serves_cri"], steps)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise GpunodeError(
            f"{JOURNAL_FILE} is damaged: delete it, and restart the container runtime"
        ) from None


def save_journal(root: Root, journal: Journal | None) -> None:
    path = root.path(JOURNAL_FILE)
    if journal is None:
        path.unlink(missing_ok=True)
    else:
        make_public_directory(path.parent)
        # Private, since a configuration may hold a password.
        write_atomically(path, json.dumps(asdict(journal)), 0o600)


def _state(text: str | None, record: dict[str, Any] | None) -> FileState:
    return FileState(text, Original(**record) if record else None)
