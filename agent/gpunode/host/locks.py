"""The file locks that keep gpunode's processes on one host from interfering with each other."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpunode.util.errors import GpunodeError
from gpunode.util.files import make_public_directory
from gpunode.util.root import Root

# The locks are outside /run/gpunode, so that deleting that directory does not release them.
HOST_LOCK = "/run/gpunode-host.lock"
# The owner of the host lock also takes this one while it changes the GPUs.
GPU_CHANGE_LOCK = "/run/gpunode-gpu-change.lock"
HOST_LOCK_SECONDS = 30
# Checking who owns a free lock takes it for a moment, so every caller waits at least this long.
MIN_WAIT_SECONDS = 1
RETRY_INTERVAL = 0.05


class FileLock:
    """An flock on a file that names its owner. The kernel releases it when the process ends.

    The file is private, because whoever can open a file can lock it. It is deleted on release.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    @property
    def is_ours(self) -> bool:
        """Whether we own the lock. A lock on a deleted or replaced file does not count."""
        if self._descriptor is None:
            return False
        try:
            return os.path.samestat(os.fstat(self._descriptor), self.path.stat())
        except OSError:
            return False

    def acquire(self, name: str, seconds: float) -> bool:
        """Takes the lock under this name, waiting up to `seconds`. Returns whether it did."""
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
        """Returns the owner's name and pid.

        None if the lock is free or this user cannot read it.
        """
        with contextlib.suppress(OSError), self.path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read() or "another gpunode process"
        return None

    def _try(self, owner: str) -> bool:
        # The previous owner may delete the file after we open it and before we lock it.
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
            with contextlib.suppress(OSError):  # The lock works without the name on a full disk.
                os.ftruncate(descriptor, 0)
                os.write(descriptor, owner.encode())
        return True

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


@contextlib.contextmanager
def host_lock(root: Root, command: str, announce: Callable[[str], None]) -> Iterator[None]:
    """Lets only one gpunode command change the host at a time. `announce` reports a wait."""
    lock = FileLock(root.path(HOST_LOCK))
    try:
        if not lock.acquire(command, MIN_WAIT_SECONDS):
            owner = lock.holder() or "another gpunode command"
            announce(f"waiting up to {HOST_LOCK_SECONDS} s for {owner} to finish")
            if not lock.acquire(command, HOST_LOCK_SECONDS):
                raise GpunodeError(
                    f"{lock.holder() or owner} is changing this host, so nothing was changed: "
                    "try again when it has finished"
                )
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def gpu_change_lock(root: Root, command: str) -> Iterator[None]:
    """Shows other processes that the GPUs are being changed. The caller must own the host lock."""
    lock = FileLock(root.path(GPU_CHANGE_LOCK))
    try:
        if not lock.acquire(command, MIN_WAIT_SECONDS):
            raise GpunodeError(f"{lock.holder()} is changing the GPUs: try again when it has ended")
        yield
    finally:
        lock.release()


def command_changing_gpus(root: Root) -> str | None:
    """Returns the name and pid of the command that is changing the GPUs, if there is one."""
    return FileLock(root.path(GPU_CHANGE_LOCK)).holder()
