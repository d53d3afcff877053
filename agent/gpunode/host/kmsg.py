"""Reads this boot's kernel log from /dev/kmsg, starting at the oldest message that it holds."""

import asyncio
import os
import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.tasks import first_of

DEVICE = "/dev/kmsg"
# A priority above 7 belongs to another facility. Matching only the kernel's own facility, which
# user space cannot use, ignores messages that a process wrote.
KERNEL_RECORD = re.compile(rb"[0-7],(\d{1,18}),(\d{1,17}),[^;]*;(.*)")
MAX_RECORD_BYTES = 8192
MAX_BATCH = 200
# The log is also read this often, in case a wake-up is missed.
POLL_INTERVAL = 5
# This pause lets a flood of messages gather into batches.
BATCH_DELAY = 0.005


@dataclass(frozen=True)
class KernelMessage:
    """One message of the kernel log. `position` is the kernel's sequence number."""

    position: int
    seconds_since_boot: float
    text: str


@dataclass(frozen=True)
class Batch:
    """The messages of one read."""

    messages: list[KernelMessage]
    # Whether the read reached the end of the log.
    is_last: bool
    # Whether the kernel overwrote messages before they were read.
    has_gap: bool


class KernelLog:
    """The host's kernel log."""

    def __init__(self, root: Root) -> None:
        self._path = root.path(DEVICE)

    async def follow(self, clock: Clock) -> AsyncGenerator[Batch, None]:
        """Yields the existing messages and then new ones. Raises OSError if it cannot read."""
        descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            reader = BatchReader(descriptor)
            while True:
                yield (batch := reader.read())
                if not batch.is_last:
                    await asyncio.sleep(0)
                    continue
                if batch.messages:
                    await clock.sleep(BATCH_DELAY)
                await first_of(self.until_written(descriptor), clock.sleep(POLL_INTERVAL))
        finally:
            os.close(descriptor)

    async def until_written(self, descriptor: int) -> None:
        """Waits until there is more to read. The simulator overrides this."""
        await until_readable(descriptor)


async def until_readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


def parse(line: bytes) -> KernelMessage | None:
    """Returns the message in a line of /dev/kmsg, or None if the kernel did not write it."""
    if not (record := KERNEL_RECORD.match(line)):
        return None
    text = record[3].decode(errors="replace").replace(r"\x0a", " ").strip()
    return KernelMessage(int(record[1]), int(record[2]) / 1e6, text)


class BatchReader:
    """Reads batches from a non-blocking descriptor of /dev/kmsg."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unfinished = b""

    def read(self) -> Batch:
        lines: list[bytes] = []
        data, has_gap = b"", False
        for _ in range(MAX_BATCH):
            try:
                data = os.read(self._descriptor, MAX_RECORD_BYTES)
            except BlockingIOError:
                data = b""
            except BrokenPipeError:
                # The ring buffer has wrapped. The next read continues at its oldest message.
                has_gap = True
                continue
            *whole, rest = (self._unfinished + data).split(b"\n")
            self._unfinished = rest[:MAX_RECORD_BYTES]
            lines += whole
            if not data or len(lines) >= MAX_BATCH:
                break
        return Batch([message for line in lines if (message := parse(line))], not data, has_gap)
