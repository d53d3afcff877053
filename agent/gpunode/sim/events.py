"""Simulates the two channels for hardware events: the kernel log and NVML's event queue.

Each is an append-only file in /run, so a reboot deletes it.
"""

import asyncio
import contextlib
import fcntl
import json
import select
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from inotify_simple import INotify, flags

from gpunode.host.kmsg import DEVICE, KernelLog, until_readable
from gpunode.sim.tree import STATE_DIRECTORY
from gpunode.util.root import Root

QUEUE = f"{STATE_DIRECTORY}/events"
POLL_INTERVAL = 0.05


@dataclass(frozen=True)
class QueuedXid:
    """An Xid in the simulated NVML event queue."""

    gpu: int
    number: int
    instance: int | None = None


def write_log(root: Root, messages: Iterable[str]) -> None:
    """Appends messages in the format of /dev/kmsg, with the file offset as the sequence number."""
    with root.path(DEVICE).open("ab") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        log.seek(0, 2)
        for message in messages:
            log.write(f"4,{log.tell()},{time.monotonic_ns() // 1000},-;{message}\n".encode())


def enqueue(root: Root, xids: Iterable[QueuedXid]) -> None:
    with root.path(QUEUE).open("a") as queue:
        fcntl.flock(queue, fcntl.LOCK_EX)
        queue.writelines(f"{json.dumps(vars(xid))}\n" for xid in xids)


class ChangeWatcher:
    """Waits for a change in a directory, since select() cannot wait on a plain file."""

    def __init__(self, directory: Path) -> None:
        self._inotify: INotify | None = None
        with contextlib.suppress(OSError):
            inotify = INotify(nonblocking=True)
            inotify.add_watch(directory, flags.MODIFY | flags.MOVED_TO)
            self._inotify = inotify

    def wait(self, seconds: float) -> None:
        if self._inotify is None:
            time.sleep(min(seconds, POLL_INTERVAL))
        elif select.select([self._inotify], [], [], seconds)[0]:
            self._inotify.read(timeout=0)

    async def until_changed(self) -> None:
        if self._inotify is None:
            await asyncio.sleep(POLL_INTERVAL)
        else:
            await until_readable(self._inotify.fileno())
            self._inotify.read(timeout=0)


class SimulatedKernelLog(KernelLog):
    """Reads the file that stands in for /dev/kmsg."""

    def __init__(self, root: Root) -> None:
        super().__init__(root)
        self._directory = root.path(STATE_DIRECTORY)
        self._watcher: ChangeWatcher | None = None

    async def until_written(self, descriptor: int) -> None:
        if (
            self._watcher is None
        ):  # The first call returns at once, to cover writes from before the watch.
            self._watcher = ChangeWatcher(self._directory)
        else:
            await self._watcher.until_changed()


class EventSet:
    """An NVML event set: receives the Xids queued after its creation, for its registered GPUs."""

    def __init__(self, root: Root) -> None:
        self.gpus: set[int] = set()
        self.watcher = ChangeWatcher(root.path(STATE_DIRECTORY))
        self._queue = root.path(QUEUE).open("rb")
        self._queue.seek(0, 2)
        self._line = b""

    def take(self) -> QueuedXid | None:
        while (line := self._line + self._queue.readline()).endswith(b"\n"):
            self._line = b""
            if (xid := QueuedXid(**json.loads(line))).gpu in self.gpus:
                return xid
        self._line = line
        return None

    def close(self) -> None:
        self._queue.close()
