"""Early notice of changes in a directory, for as long as the kernel has inotify to spare."""

import asyncio
import errno
import os
from pathlib import Path

from inotify_simple import INotify, flags

from gpunode.model import Problem, ProblemId, Severity, problem_ids
from gpunode.util.errors import describe
from gpunode.util.watchable import Watchable

CHANGES = flags.CREATE | flags.DELETE | flags.MOVED_TO | flags.MOVED_FROM | flags.DELETE_SELF


class DirectoryWatch:
    """Counts changes, and each renewal as one, so that a missed event costs only time."""

    def __init__(self, directory: Path) -> None:
        self.changes = Watchable(0)
        self._directory = directory
        self._inotify: INotify | None = None

    def renew(self) -> Problem | None:
        """Watch whatever directory has the name now, or say what prevents it."""
        self._count()
        try:
            if self._inotify is None:
                self._inotify = INotify(nonblocking=True)
                asyncio.get_running_loop().add_reader(self._inotify, self._drain, self._inotify)
            self._inotify.add_watch(self._directory, CHANGES)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            return explain(error)
        return None

    def close(self) -> None:
        if self._inotify is not None:
            asyncio.get_running_loop().remove_reader(self._inotify)
            self._inotify.close()
            self._inotify = None

    def _drain(self, inotify: INotify) -> None:
        inotify.read(timeout=0)
        self._count()

    def _count(self) -> None:
        self.changes.set(self.changes.value + 1)


def explain(error: OSError) -> Problem:
    """Name the limit that ran out. The kernel says "too many open files" for two of them."""
    if error.errno == errno.EMFILE and _has_free_descriptor():
        return _exhausted("inotify_instances", "fs.inotify.max_user_instances")
    if error.errno == errno.ENOSPC:
        return _exhausted("inotify_watches", "fs.inotify.max_user_watches")
    if error.errno == errno.ENFILE:
        return _exhausted("system_files", "fs.file-max")
    if error.errno == errno.EMFILE:
        return _exhausted("open_files", "the agent's LimitNOFILE", "systemctl edit gpunode")
    seen = f"inotify is unavailable ({describe(error)}), so kubelet's socket is polled instead"
    return Problem(
        problem_ids.LIMITS_INOTIFY, Severity.WARNING, seen, "Nothing: GPUs are served as usual."
    )


def _exhausted(name: str, limit: str, tool: str = "sysctl, or run site.yml") -> Problem:
    seen = f"{limit} has run out, so kubelet's socket is polled instead of watched"
    return Problem(ProblemId(f"limits.{name}"), Severity.WARNING, seen, f"Raise it with {tool}.")


def _has_free_descriptor() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno != errno.EMFILE
    return True
