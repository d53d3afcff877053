"""The control socket. Anyone on the host may read through it; only root may change anything."""

import asyncio
import json
import os
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import dacite

from gpunode.base.clock import Clock
from gpunode.base.errors import GpunodeError
from gpunode.base.files import make_public_directory
from gpunode.base.servers import Connections

MAX_CONNECTIONS = 32
MAX_REQUEST_BYTES = 16 * 1024
REQUEST_DEADLINE = 10
CHECK_INTERVAL = 2


@dataclass(frozen=True)
class Command:
    run: Callable[..., Awaitable[object]]
    is_read_only: bool = False
    # The dataclass that `run` takes, which the request's other keys fill.
    takes: type | None = None


class ControlServer:
    def __init__(self, path: Path, commands: Mapping[str, Command], clock: Clock) -> None:
        self._path = path
        self._commands = commands
        self._clock = clock
        # Counted apart, so that other users cannot crowd root out.
        self._connections = {
            is_trusted: Connections(self._answer, clock, MAX_CONNECTIONS, REQUEST_DEADLINE)
            for is_trusted in (True, False)
        }

    async def run(self) -> None:
        while True:
            make_public_directory(self._path.parent)
            self._path.unlink(missing_ok=True)
            server = await asyncio.start_unix_server(
                self._accept, self._path, limit=MAX_REQUEST_BYTES
            )
            try:
                self._path.chmod(0o666)
                while self._path.exists():
                    await self._clock.sleep(CHECK_INTERVAL)
            finally:
                server.close()
                self._path.unlink(missing_ok=True)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self._connections[_is_trusted(writer)].accept(reader, writer)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            command, arguments = await self._read_request(reader)
            if not command.is_read_only and not _is_trusted(writer):
                raise GpunodeError("only root may change the agent: use sudo")
            reply = {"result": await command.run(*arguments)}
        except GpunodeError as error:
            reply = {"error": str(error)}
        writer.write(json.dumps(reply).encode() + b"\n")

    async def _read_request(self, reader: asyncio.StreamReader) -> tuple[Command, list[object]]:
        try:
            request = json.loads(await reader.readline())
            command = self._commands[request["command"]]
            return command, [dacite.from_dict(command.takes, request)] if command.takes else []
        except (ValueError, KeyError, TypeError, RecursionError, dacite.DaciteError):
            known = ", ".join(self._commands)
            raise GpunodeError(f"not a request that this agent knows; it has {known}") from None


def _is_trusted(writer: asyncio.StreamWriter) -> bool:
    """Root, or whoever runs the agent: in the demo that is an ordinary user."""
    layout = struct.Struct("iII")
    connection = writer.get_extra_info("socket")
    _pid, uid, _gid = layout.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    )
    return uid in (0, os.getuid())
