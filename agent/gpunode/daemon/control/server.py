"""Serves the control sockets. Any user on the host may read; only root may change anything."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dacite

from gpunode.daemon.control.client import ROOT_SOCKET_NAME
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.files import make_public_directory
from gpunode.util.processes import peer_of
from gpunode.util.servers import Connections, next_client
from gpunode.util.tasks import first_of

MAX_CONNECTIONS = 32
REQUEST_DEADLINE = 10
CHECK_INTERVAL = 2
# The delay after accepting another user's connection, so that a flood of them leaves the agent time
# for its work.
UNTRUSTED_INTERVAL = 0.01


@dataclass(frozen=True)
class ControlCommand:
    """A command that the control sockets accept."""

    run: Callable[..., Awaitable[object]]
    # Whether users other than root may run it.
    is_read_only: bool = False
    # The dataclass that `run` takes as its argument. It is filled from the request's other keys.
    request_type: type | None = None
    # Removes from the result what a user other than root may not see.
    redact: Callable[[Any], object] = lambda result: result


class ControlServer:
    """Answers one JSON request on each connection, with one line of JSON."""

    def __init__(self, path: Path, commands: Mapping[str, ControlCommand], clock: Clock) -> None:
        self._path = path
        self._commands = commands
        self._clock = clock
        # The two kinds of connection have separate limits, so that other users cannot lock root
        # out.
        self._connections = {
            is_trusted: Connections(self._respond, clock, MAX_CONNECTIONS, REQUEST_DEADLINE)
            for is_trusted in (True, False)
        }

    async def run(self) -> None:
        # The kernel's queue of connections is shared by all users, so root has its own socket.
        await first_of(
            self._listen(self._path.with_name(ROOT_SOCKET_NAME), 0o600),
            self._listen(self._path, 0o666),
        )

    async def _listen(self, path: Path, mode: int) -> None:
        """Serves at this path, and binds it again whenever it is deleted or replaced."""
        while True:
            make_public_directory(path.parent)
            path.unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(str(path))
                bound = path.stat()
                try:
                    path.chmod(mode)
                    listener.listen()
                    await first_of(self._accept(listener), self._until_replaced(path, bound))
                finally:
                    if _is_at(path, bound):
                        path.unlink(missing_ok=True)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            client = await next_client(listener, self._clock)
            is_trusted = _is_trusted(client)
            self._connections[is_trusted].admit(client)
            # Yield even for root, since an accept that returns at once lets no other task run.
            await (asyncio.sleep(0) if is_trusted else self._clock.sleep(UNTRUSTED_INTERVAL))

    async def _until_replaced(self, path: Path, bound: os.stat_result) -> None:
        while _is_at(path, bound):
            await self._clock.sleep(CHECK_INTERVAL)

    async def _respond(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            command, arguments = await self._read_request(reader)
            is_trusted = _is_trusted(writer.get_extra_info("socket"))
            if not command.is_read_only and not is_trusted:
                raise GpunodeError("only root may change the agent: use sudo")
            result = await command.run(*arguments)
            response = {"result": result if is_trusted else command.redact(result)}
        except GpunodeError as error:
            response = {"error": str(error)}
        writer.write(json.dumps(response).encode() + b"\n")

    async def _read_request(
        self, reader: asyncio.StreamReader
    ) -> tuple[ControlCommand, list[object]]:
        try:
            request = json.loads(await reader.readline())
            command = self._commands[request["command"]]
            return command, [
                dacite.from_dict(command.request_type, request)
            ] if command.request_type else []
        except (ValueError, KeyError, TypeError, RecursionError, dacite.DaciteError):
            known = ", ".join(self._commands)
            raise GpunodeError(
                f"this agent does not know that request; its commands are {known}"
            ) from None


def _is_trusted(connection: socket.socket) -> bool:
    """Whether the peer is root or the agent's own user, who in the demo is an ordinary user."""
    return peer_of(connection).uid in (0, os.getuid())


def _is_at(path: Path, bound: os.stat_result) -> bool:
    """Whether the path still leads to the socket that was bound there."""
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), bound)
    return False
