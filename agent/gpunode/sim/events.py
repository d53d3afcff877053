"""A simulated driver's two ways to tell of an event: the kernel's log, and NVML's event queue.

Each is a file that only grows, and that a reboot deletes with the rest of /run.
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
    gpu: int
    number: int
    instance: int | None = None


def write_log(root: Root, messages: Iterable[str]) -> None:
    """In /dev/kmsg's format, with the offset in the file as the sequence number."""
    with root.path(DEVICE).open("ab") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        log.seek(0, 2)
        for message in messages:
            log.write(f"4,{log.tell()},{time.monotonic_ns() // 1000},-;{message}\n".encode())


def enqueue(root: Root, xids: Iterable[QueuedXid]) -> None:
    with root.path(QUEUE).open("a") as queue:
        fcntl.flock(queue, fcntl.LOCK_EX)
        queue.writelines(f"{json.dumps(vars(xid))}\n" for xid in xids)


class Doorbell:
    """Rings when the simulation changes. A plain file cannot be waited on as a device can."""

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

    async def until_rung(self) -> None:
        if self._inotify is None:
            await asyncio.sleep(POLL_INTERVAL)
        else:
            await until_readable(self._inotify.fileno())
            self._inotify.read(timeout=0)


class SimulatedKernelLog(KernelLog):
    def __init__(self, root: Root) -> None:
        super().__init__(root)
        self._directory = root.path(STATE_DIRECTORY)
        self._doorbell: Doorbell | None = None

    async def until_written(self, descriptor: int) -> None:
        if self._doorbell is None:  # Returning at once covers what was written before it hung.
            self._doorbell = Doorbell(self._directory)
        else:
            await self._doorbell.until_rung()


class EventSet:
    """Hears what is queued after it was made, for the GPUs that are registered with it."""

    def __init__(self, root: Root) -> None:
        self.gpus: set[int] = set()
        self.doorbell = Doorbell(root.path(STATE_DIRECTORY))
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
