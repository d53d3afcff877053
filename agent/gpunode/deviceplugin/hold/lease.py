"""A write lease on one file. While it is in place, any other process's `open` call waits."""

import errno
import fcntl
import os
import re
import stat
import time

# An error that lasts less than this is not reported. Most are a reader that has the file open.
ERROR_DELAY = 1
# Linux before 6.1 does not count a waiting process as having the file open. If the lease is taken
# again before that process has woken, it waits again and the lease does not show that. So the lease
# is taken again only after the first of these times, and is checked for waiters after the second.
RETAKE_DELAY, RECHECK_DELAY = 0.02, 0.2


class Lease:
    """The lease on whichever file is at a path. The kernel sends SIGIO when an opener arrives."""

    def __init__(self, path: str, host_resolv_conf: str) -> None:
        self.path = path
        self._host_resolv_conf = host_resolv_conf
        self._descriptor: int | None = None
        self._failing_since: float | None = None
        self._passed_at: float | None = None
        # Why the last attempts to take the lease have failed, if they have.
        self.error: str | None = None

    @property
    def is_taken(self) -> bool:
        return self._descriptor is not None

    def has_opener(self) -> bool:
        """Returns whether a process has tried to open the file since the lease was taken."""
        if self._descriptor is None:
            return False
        if self._passed_at and time.monotonic() - self._passed_at > RECHECK_DELAY:
            self._passed_at = None
            if self.waiting_pids():
                return True
        return fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) != fcntl.F_WRLCK

    def waiting_pids(self) -> set[int]:
        """Returns the processes whose `open` call is waiting for this lease."""
        assert self._descriptor is not None
        with open("/proc/locks") as file:  # noqa: PTH123 (pathlib would add 1 MiB to the holder)
            locks = file.read()
        # The processes that wait for a lock follow it, on lines that have its number and an arrow.
        inode = os.fstat(self._descriptor).st_ino
        ours = re.search(rf"^(\d+): LEASE .* {os.getpid()} \w+:\w+:{inode} ", locks, re.M)
        waiting = re.findall(rf"^{ours[1]}: +-> \D*(\d+)", locks, re.M) if ours else ()
        return set(map(int, waiting))

    def take(self) -> None:
        """Takes the lease if it can, and moves it if the file has been replaced."""
        if self._passed_at and time.monotonic() - self._passed_at < RETAKE_DELAY:
            return
        try:
            status = self._leasable_file()
            if self._descriptor is None or not os.path.samestat(status, os.fstat(self._descriptor)):
                self._close()
                self._descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
                fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError as error:
            self._close()
            self._record_failure(error)
        else:
            self.error = self._failing_since = None

    def release(self) -> None:
        """Lets every waiting process go on."""
        self._close()
        self._passed_at = time.monotonic()

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _leasable_file(self) -> os.stat_result:
        status = os.stat(self.path)  # noqa: PTH116
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        # This is checked each time, because /etc/resolv.conf may become a symlink to the file.
        if is_same_file(self.path, self._host_resolv_conf):
            raise OSError(errno.EINVAL, "it is the file behind /etc/resolv.conf")
        return status

    def _record_failure(self, error: OSError) -> None:
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        if now - self._failing_since >= ERROR_DELAY and error.errno != errno.ENOENT:
            is_open = error.errno == errno.EAGAIN
            self.error = "another program keeps it open" if is_open else error.strerror


def is_same_file(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    try:
        return os.path.samefile(first, second)  # noqa: PTH121
    except OSError:
        return False
