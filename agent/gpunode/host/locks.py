"""The locks that keep gpunode's processes on one host out of each other's way."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpunode.util.errors import GpunodeError
from gpunode.util.files import make_public_directory
from gpunode.util.root import Root

# Outside /run/gpunode, so that deleting that directory lets no second command in.
HOST_LOCK = "/run/gpunode-host.lock"
# Held by the holder of the host's lock, for the part of its work that changes the GPUs.
GPU_CHANGE_LOCK = "/run/gpunode-gpu-change.lock"
HOST_LOCK_SECONDS = 30
# `FileLock.holder` takes a free lock for a moment, so nobody gives up on one sooner than this.
MIN_WAIT_SECONDS = 1
RETRY_INTERVAL = 0.05


class FileLock:
    """An flock on a file that names its holder. The kernel releases it when the process ends.

    The file is private, because whoever can open a file can lock it. It is deleted on release.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    @property
    def is_ours(self) -> bool:
        """False too once the file has been deleted or replaced, since it then excludes nobody."""
        if self._descriptor is None:
            return False
        try:
            return os.path.samestat(os.fstat(self._descriptor), self.path.stat())
        except OSError:
            return False

    def acquire(self, name: str, seconds: float) -> bool:
        """Takes the lock for the process called `name`, and returns whether it could in time."""
        deadline = time.monotonic() + seconds
        while not self._try(f"{name} (pid {os.getpid()})"):
            if time.monotonic() >= deadline:
                return False
            time.sleep(RETRY_INTERVAL)
        return True

    def release(self) -> None:
        if self.is_ours:
            with contextlib.suppress(OSError):  # A file that nobody has locked is harmless.
                self.path.unlink()
        self._close()

    def holder(self) -> str | None:
        """The holder's name and pid. None if the lock is free, or this user may not look."""
        with contextlib.suppress(OSError), self.path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read() or "another gpunode process"
        return None

    def _try(self, holder: str) -> bool:
        # The file may be deleted by its last holder between our opening and our locking it.
        while not self.is_ours:
            self._close()
            make_public_directory(self.path.parent)
            self._descriptor = descriptor = os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                self._close()
                if isinstance(error, BlockingIOError):
                    return False
                raise
            with contextlib.suppress(OSError):  # A full disk costs only the name.
                os.ftruncate(descriptor, 0)
                os.write(descriptor, holder.encode())
        return True

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


@contextlib.contextmanager
def host_lock(root: Root, command: str, announce: Callable[[str], None]) -> Iterator[None]:
    """Keeps two of our commands from changing one host at once. `announce` is told of a wait."""
    lock = FileLock(root.path(HOST_LOCK))
    try:
        if not lock.acquire(command, MIN_WAIT_SECONDS):
            holder = lock.holder() or "another gpunode command"
            announce(f"waiting up to {HOST_LOCK_SECONDS} s for {holder} to finish")
            if not lock.acquire(command, HOST_LOCK_SECONDS):
                raise GpunodeError(
                    f"{lock.holder() or holder} is changing this host, so nothing was changed: "
                    "try again when it has finished"
                )
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def gpu_change_lock(root: Root, command: str) -> Iterator[None]:
    """Shows other processes that the GPUs are being changed. The caller has the host's lock."""
    lock = FileLock(root.path(GPU_CHANGE_LOCK))
    try:
        if not lock.acquire(command, MIN_WAIT_SECONDS):
            raise GpunodeError(f"{lock.holder()} is changing the GPUs: try again when it has ended")
        yield
    finally:
        lock.release()


def command_changing_gpus(root: Root) -> str | None:
    """The name and pid of the command that is changing the GPUs now, if there is one."""
    return FileLock(root.path(GPU_CHANGE_LOCK)).holder()
