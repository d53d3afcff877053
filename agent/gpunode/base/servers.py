"""Serving short exchanges to clients that may be slow, idle or many."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from gpunode.base.clock import Clock

Exchange = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class Connections:
    """Gives each exchange a deadline, and drops the oldest when there are too many.

    Dropping the oldest, not the newest, means that idle clients cannot lock a real one out.
    """

    def __init__(self, exchange: Exchange, clock: Clock, limit: int, deadline: float) -> None:
        self._exchange = exchange
        self._clock = clock
        self._limit = limit
        self._deadline = deadline
        self._open: list[asyncio.StreamWriter] = []

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._open.append(writer)
        if len(self._open) > self._limit:
            self._open.pop(0).transport.abort()
        try:
            # Nothing awaits this task, and before 3.12 asyncio logs its cancellation as an error.
            with contextlib.suppress(OSError, asyncio.CancelledError):
                await self._clock.within(self._deadline, self._converse(reader, writer))
        finally:
            writer.transport.abort()
            if writer in self._open:
                self._open.remove(writer)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # With no allowance, drain() returns only once the kernel has taken the whole reply.
        writer.transport.set_write_buffer_limits(0)
        await self._exchange(reader, writer)
        await writer.drain()
