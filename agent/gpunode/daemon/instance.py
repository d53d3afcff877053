"""At most one agent for each host: two would take each other's sockets."""

import contextlib

from gpunode.host.locks import MIN_WAIT_SECONDS, FileLock
from gpunode.host.originals import STATE_DIRECTORY
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import RUNTIME_DIRECTORY, Root

NAME = "gpunode run"


class AgentLock:
    """Held for as long as the agent runs, whether or not it answers.

    It is two files on different file systems, so that it outlasts the deletion of either directory.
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
        """The running agent's name and pid. Only root can see them."""
        return self._in_memory.holder() or self._on_disk.holder()

    def acquire(self) -> None:
        try:
            self._take(self._in_memory)
        except OSError as error:
            hint = "Run it as root, or try `gpunode demo`."
            raise GpunodeError(f"the agent cannot start: {describe(error)}\n{hint}") from None
        with contextlib.suppress(OSError):  # The agent serves with a disk that cannot be written.
            self._take(self._on_disk)

    def restore(self) -> None:
        """Locks again each file that was deleted. Raises if another agent has taken our place."""
        rivals = []
        for lock in self._locks:
            with contextlib.suppress(OSError):
                if not lock.acquire(NAME, 0):
                    rivals.append(lock.holder())
        if any(rivals) and not any(lock.is_ours for lock in self._locks):
            rival = next(filter(None, rivals))
            raise GpunodeError(f"this agent's lock files were deleted, and {rival} has taken over")

    def release(self) -> None:
        for lock in self._locks:
            lock.release()

    def _take(self, lock: FileLock) -> None:
        if not lock.acquire(NAME, MIN_WAIT_SECONDS):
            holder = lock.holder() or "it has just ended"
            raise GpunodeError(f"another agent holds {lock.path}: {holder}. See `gpunode status`.")
