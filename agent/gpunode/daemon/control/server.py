"""The control sockets. Anyone on the host may read through one; only root may change anything."""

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

from gpunode.daemon.control.client import ROOT_SOCKET_NAME, peer_of
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.files import make_public_directory
from gpunode.util.servers import Connections, next_client
from gpunode.util.tasks import first_of

MAX_CONNECTIONS = 32
REQUEST_DEADLINE = 10
CHECK_INTERVAL = 2
# Between two connections of other users, so that a flood leaves the agent time for its work.
UNTRUSTED_INTERVAL = 0.01


@dataclass(frozen=True)
class Command:
    run: Callable[..., Awaitable[object]]
    is_read_only: bool = False
    # The dataclass that `run` takes, which the request's other keys fill.
    takes: type | None = None
    # What is left of its answer for a user other than root.
    for_others: Callable[[Any], object] = lambda answer: answer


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
        # The kernel's queue of connections cannot tell users apart, so root has one of its own.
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
                    await first_of(self._accept(listener), self._until_gone(path, bound))
                finally:
                    if _is_at(path, bound):
                        path.unlink(missing_ok=True)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            client = await next_client(listener, self._clock)
            is_trusted = _is_trusted(client)
            self._connections[is_trusted].admit(client)
            # Even for root, since an accept that need not wait lets no other task run.
            await (asyncio.sleep(0) if is_trusted else self._clock.sleep(UNTRUSTED_INTERVAL))

    async def _until_gone(self, path: Path, bound: os.stat_result) -> None:
        while _is_at(path, bound):
            await self._clock.sleep(CHECK_INTERVAL)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            command, arguments = await self._read_request(reader)
            is_trusted = _is_trusted(writer.get_extra_info("socket"))
            if not command.is_read_only and not is_trusted:
                raise GpunodeError("only root may change the agent: use sudo")
            answer = await command.run(*arguments)
            reply = {"result": answer if is_trusted else command.for_others(answer)}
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


def _is_trusted(connection: socket.socket) -> bool:
    """Root, or whoever runs the agent: in the demo that is an ordinary user."""
    return peer_of(connection).uid in (0, os.getuid())


def _is_at(path: Path, bound: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), bound)
    return False
