"""The lock that allows only one agent on a host. Two would replace each other's sockets."""

import contextlib

from gpunode.host.locks import MIN_WAIT_SECONDS, FileLock
from gpunode.host.originals import STATE_DIRECTORY
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import RUNTIME_DIRECTORY, Root

OWNER_NAME = "gpunode run"


class AgentLock:
    """A lock that the agent holds for as long as it runs, even while it does not answer.

    It consists of two files on different file systems, so that it survives the deletion of either
    directory.
    """

    def __init__(self, root: Root) -> None:
        self._in_memory = FileLock(root.path(f"{RUNTIME_DIRECTORY}/agent.lock"))
        self._on_disk = FileLock(root.path(f"{STATE_DIRECTORY}/agent.lock"))
        self._locks = self._in_memory, self._on_disk

    @property
    def is_intact(self) -> bool:
        """Whether this process holds both files."""
        return all(lock.is_ours for lock in self._locks)

    def holder(self) -> str | None:
        """Returns the running agent's name and pid, or None. Only root can see them."""
        return self._in_memory.holder() or self._on_disk.holder()

    def acquire(self) -> None:
        """Takes the lock. Raises GpunodeError if another agent has it."""
        try:
            self._take(self._in_memory)
        except OSError as error:
            hint = "Run it as root, or try `gpunode demo`."
            raise GpunodeError(f"the agent cannot start: {describe(error)}\n{hint}") from None
        # The agent must run even if the disk cannot be written.
        with contextlib.suppress(OSError):
            self._take(self._on_disk)

    def restore(self) -> None:
        """Locks each deleted file again. Raises GpunodeError if another agent has taken both."""
        owners = []
        for lock in self._locks:
            with contextlib.suppress(OSError):
                if not lock.acquire(OWNER_NAME, 0):
                    owners.append(lock.holder())
        if any(owners) and not any(lock.is_ours for lock in self._locks):
            owner = next(filter(None, owners))
            raise GpunodeError(f"this agent's lock files were deleted, and {owner} has taken over")

    def release(self) -> None:
        for lock in self._locks:
            lock.release()

    def _take(self, lock: FileLock) -> None:
        if not lock.acquire(OWNER_NAME, MIN_WAIT_SECONDS):
            holder = lock.holder() or "it has just exited"
            raise GpunodeError(f"another agent holds {lock.path}: {holder}. See `gpunode status`.")
