"""Passes the plugin's sockets from an agent that restarts to its successor.

Kubelet withdraws a resource's devices when its ListAndWatch stream ends. So the agent leaves that
stream open, and tells kubelet with GOAWAY to make further calls on a new connection. Those wait in
the listening socket's queue until the successor accepts them, and the successor registers again.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from gpunode.util.clock import Clock

if TYPE_CHECKING:
    from gpunode.deviceplugin.server import PluginServer

log = logging.getLogger(__name__)

# The devices stay Healthy while no agent watches them, so a successor has only this long to
# register. A call of kubelet's that it has not accepted fails after 20 s.
TAKEOVER_DEADLINE = 30
# How long a registration, and then a call, may take to finish before the agent exits regardless.
FINISH_DEADLINE = 6
CHECK_INTERVAL = 0.005


class Handover:
    """The sockets that this agent has inherited, and the servers whose sockets it can pass on."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.servers: set[PluginServer] = set()
        # The inherited sockets that no server has taken over yet, by the listening socket's path.
        self._inherited: dict[Path, list[socket.socket]] = {}

    def inherit(self, sockets: Iterable[socket.socket]) -> None:
        for each in sockets:
            self._inherited.setdefault(Path(each.getsockname()), []).append(each)

    def take(self, path: Path) -> list[socket.socket]:
        """Returns the inherited sockets of this path. The caller must close them."""
        return self._inherited.pop(path, [])

    def close_all_but(self, paths: Collection[Path]) -> None:
        """Closes the other inherited sockets, which makes kubelet withdraw their devices."""
        for path in self._inherited.keys() - paths:
            log.info("closing %s, which the previous agent served", path.name)
            for each in self.take(path):
                each.close()

    async def close_when_late(self) -> None:
        if self._inherited:
            await self._clock.sleep(TAKEOVER_DEADLINE)
            self.close_all_but(())

    async def detach(self) -> list[socket.socket]:
        """Stops serving, and returns the sockets for the successor.

        A server that is still registering, or busy with a call, is left out. It ends its stream as
        it does when the agent stops, since kubelet would wait forever for an unanswered call.
        """
        await self._wait_until(lambda: all(server.is_watched for server in self.servers))
        servers = [server for server in self.servers if server.is_watched]
        await asyncio.gather(*(server.stop_accepting() for server in servers))
        await self._wait_until(lambda: all(server.is_idle for server in servers))
        ready = [server for server in servers if server.is_watched and server.is_idle]
        unclaimed = [each for path in [*self._inherited] for each in self.take(path)]
        return [*unclaimed, *(each for server in ready for each in server.detach())]

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = self._clock.now() + FINISH_DEADLINE
        while not condition() and self._clock.now() < deadline:
            await self._clock.sleep(CHECK_INTERVAL)
