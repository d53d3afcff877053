"""Follows whether CDI devices would reach a container, as the runtime and kubelet restart."""

import logging

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.root import Root
from gpunode.base.tasks import first_of
from gpunode.config.serving import InjectionConfig
from gpunode.model import Problem, Severity
from gpunode.plugin import PLUGIN_DIRECTORY
from gpunode.plugin.sockets import KUBELET_SOCKET
from gpunode.runtime.cri import incarnation

log = logging.getLogger(__name__)

CHECK_INTERVAL = 2
RETRY_INTERVAL = 30
# A resource that waits for a rival to go may never register.
REGISTRATION_DEADLINE = 2
UNKNOWN = "the runtime and kubelet have not been asked yet"


class CdiWatch:
    def __init__(self, root: Root, board: Board, clock: Clock) -> None:
        self._root = root
        self._board = board
        self._clock = clock
        self._obstacle: str | None = UNKNOWN
        self._sockets: dict[str, object] = {}

    @property
    def obstacle(self) -> str | None:
        """A yes from before either was restarted says nothing."""
        return UNKNOWN if self._obstacle is None and not self._is_current() else self._obstacle

    def doubt(self, config: InjectionConfig) -> Problem | None:
        """About a strategy that uses CDI regardless."""
        if not config.needs_cdi or self._obstacle in (None, UNKNOWN):
            return None
        seen = f"the strategy uses CDI, and pods may start without their GPUs: {self._obstacle}"
        fix = "Leave the strategy out, for `auto`, or run `gpunode runtime configure`."
        return Problem("injection.no_cdi", Severity.WARNING, seen, fix)

    async def run(self) -> None:
        # The import alone would hold up the lists of the resources that register later.
        await self._board.until(lambda status: status.connected_resources)
        all_registered = self._board.until(lambda status: status.is_watched)
        await first_of(all_registered, self._clock.sleep(REGISTRATION_DEADLINE))
        from gpunode.runtime.cdi_support import find_support

        while True:
            kubelet = f"{PLUGIN_DIRECTORY}/{KUBELET_SOCKET}"
            sockets: dict[str, object] = {kubelet: incarnation(self._root, kubelet)}
            support = await find_support(self._root)
            if support.socket:
                sockets[support.socket] = support.incarnation
            if support.obstacle != self._obstacle:
                log.info("CDI: %s", support.obstacle or "the runtime and kubelet take it")
            self._obstacle, self._sockets = support.obstacle, sockets
            self._board.post(cdi_obstacle=support.obstacle)
            retry = [] if support.socket else [self._clock.sleep(RETRY_INTERVAL)]
            await first_of(self._until_outdated(), *retry)

    async def _until_outdated(self) -> None:
        while True:
            await self._clock.sleep(CHECK_INTERVAL)
            if not self._is_current():
                return

    def _is_current(self) -> bool:
        return all(incarnation(self._root, path) == was for path, was in self._sockets.items())
