"""The socket on which one resource's DevicePlugin service is served, and its connections."""

import asyncio
import contextlib
import socket
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakSet

from gpunode.deviceplugin.service import DevicePlugin
from gpunode.deviceplugin.wire import Connection

# More turns of the event loop than asyncio needs to set up a connection that it has accepted.
SETUP_TURNS = 10


class PluginServer:
    """Serves one registration, on a new socket or on one that an earlier agent has passed on."""

    def __init__(self, path: Path, service: DevicePlugin) -> None:
        self._path = path
        self._service = service
        self._connections = WeakSet[Connection]()
        self._listener: socket.socket | None = None
        self._server: asyncio.Server | None = None
        # The connections of earlier agents. Nothing is sent on them, but they must stay open: when
        # one ends, kubelet disconnects whichever plugin has the resource's name by then.
        self._parked: list[socket.socket] = []
        self._is_detached = False

    @property
    def is_watched(self) -> bool:
        """Whether kubelet has its ListAndWatch stream open to this server."""
        is_over = self._is_detached or self._service.stream_closed.is_set()
        return self._service.stream_opened.is_set() and not is_over

    @property
    def is_idle(self) -> bool:
        """Whether every call so far has been answered, and every list has been sent."""
        return all(connection.is_idle for connection in self._connections)

    async def start(self, inherited: Sequence[socket.socket]) -> None:
        """Starts to accept connections. It takes over the `inherited` sockets of this path."""
        for each in inherited:
            if not each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                self._parked.append(each)
            elif self._path.exists():  # Kubelet deletes the file when it starts.
                self._listener = each
            else:
                each.close()
        if not self._listener:
            self._path.unlink(missing_ok=True)
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(str(self._path))
            self._path.chmod(0o600)
        # create_unix_server is avoided, since from Python 3.13 it deletes the file when it closes.
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(self._connect, sock=self._listener)

    async def stop_accepting(self) -> None:
        """Leaves any further connection in the socket's queue."""
        if self._listener and self._server and self._server.is_serving():
            asyncio.get_running_loop().remove_reader(self._listener)
        for _ in range(SETUP_TURNS):
            await asyncio.sleep(0)

    def detach(self) -> list[socket.socket]:
        """Stops serving, and returns the sockets that must stay open for kubelet not to notice."""
        assert self._listener
        self._is_detached = True
        connections = filter(None, (connection.detach() for connection in self._connections))
        return [self._listener.dup(), *self._parked, *connections]

    def hang_up(self) -> None:
        """Ends kubelet's streams, which withdraws the devices, unless the server is detached."""
        if not self._is_detached:
            self._service.hang_up()
            for each in self._parked:
                each.close()
            with contextlib.suppress(OSError):
                self._path.unlink()

    def close(self) -> None:
        if self._server:
            self._server.close()
        elif self._listener:
            self._listener.close()

    def _connect(self) -> Connection:
        connection = Connection(self._service.methods)
        self._connections.add(connection)
        return connection
