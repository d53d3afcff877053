"""Watches a directory with inotify. Callers also poll, since inotify may be unavailable."""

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
    """Counts the changes in a directory.

    Each renewal counts as a change too, so a missed event only delays the caller.
    """

    def __init__(self, directory: Path) -> None:
        self.changes = Watchable(0)
        self._directory = directory
        self._inotify: INotify | None = None

    def renew(self) -> Problem | None:
        """Watches the directory that is now at the path.

        Returns what prevents that, if anything.
        """
        self._count()
        try:
            if self._inotify is None:
                self._inotify = INotify(nonblocking=True)
                asyncio.get_running_loop().add_reader(
                    self._inotify, self._read_events, self._inotify
                )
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

    def _read_events(self, inotify: INotify) -> None:
        inotify.read(timeout=0)
        self._count()

    def _count(self) -> None:
        self.changes.set(self.changes.value + 1)


def explain(error: OSError) -> Problem:
    """Returns the problem that names the limit behind an inotify error.

    The kernel returns EMFILE both for too many inotify instances and for too many open files.
    """
    if error.errno == errno.EMFILE and _has_free_descriptor():
        return _exhausted(problem_ids.LIMITS_INOTIFY_INSTANCES, "fs.inotify.max_user_instances")
    if error.errno == errno.ENOSPC:
        return _exhausted(problem_ids.LIMITS_INOTIFY_WATCHES, "fs.inotify.max_user_watches")
    if error.errno == errno.ENFILE:
        return _exhausted(problem_ids.LIMITS_SYSTEM_FILES, "fs.file-max")
    if error.errno == errno.EMFILE:
        limit = "the agent's LimitNOFILE"
        return _exhausted(problem_ids.LIMITS_OPEN_FILES, limit, "systemctl edit gpunode")
    seen = f"inotify is unavailable ({describe(error)}), so kubelet's socket is polled instead"
    fix = "No action is needed: GPUs are advertised as usual."
    return Problem(problem_ids.LIMITS_INOTIFY, Severity.WARNING, seen, fix)


def _exhausted(problem_id: ProblemId, limit: str, tool: str = "sysctl, or run site.yml") -> Problem:
    seen = f"{limit} has run out, so kubelet's socket is polled instead of watched"
    return Problem(problem_id, Severity.WARNING, seen, f"Raise it with {tool}.")


def _has_free_descriptor() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno != errno.EMFILE
    return True
