"""Serves short request-response exchanges to clients that may be slow, idle or numerous."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Awaitable, Callable

from gpunode.util.clock import Clock
from gpunode.util.tasks import cancel

Exchange = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]
MAX_REQUEST_BYTES = 16 * 1024
PAUSE_AFTER_ERROR = 0.5


async def next_client(listener: socket.socket, clock: Clock) -> socket.socket:
    """Accepts the next client. While descriptors run out, clients wait in the kernel's queue."""
    listener.setblocking(False)
    while True:
        try:
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        except OSError:
            await clock.sleep(PAUSE_AFTER_ERROR)


class Connections:
    """Serves connections, each with a deadline, and closes the oldest when there are too many.

    Closing the oldest rather than the newest means that idle clients cannot lock a real one out.
    asyncio's own servers are not used, since they would not count a client until its TLS handshake
    had finished.
    """

    def __init__(self, exchange: Exchange, clock: Clock, limit: int, deadline: float) -> None:
        self._exchange = exchange
        self._clock = clock
        self._limit = limit
        self._deadline = deadline
        self._open: dict[asyncio.Task[None], socket.socket] = {}

    def admit(self, client: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        """Starts serving a client in a task of its own."""
        for task in list(self._open)[: -self._limit + 1]:
            task.cancel()
        task = asyncio.create_task(self._serve(client, tls))
        self._open[task] = client
        task.add_done_callback(lambda done: self._open.pop(done).close())

    async def close(self) -> None:
        await cancel(*self._open)

    async def _serve(self, client: socket.socket, tls: ssl.SSLContext | None) -> None:
        with contextlib.suppress(OSError):
            await self._clock.within(self._deadline, self._run_exchange(client, tls))

    async def _run_exchange(self, client: socket.socket, tls: ssl.SSLContext | None) -> None:
        loop = asyncio.get_running_loop()
        reader = asyncio.StreamReader(MAX_REQUEST_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, client, ssl=tls)
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        try:
            await self._exchange(reader, writer)
            writer.close()
            await writer.wait_closed()
        except BaseException:
            transport.abort()
            raise
