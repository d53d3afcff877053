"""Follows whether CDI devices would reach a container, as the runtime and kubelet restart."""

import asyncio
import logging
import operator
from functools import partial

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.latest import Latest
from gpunode.base.root import Root
from gpunode.base.tasks import first_of
from gpunode.config.serving import InjectionConfig
from gpunode.kubelet import PLUGIN_DIRECTORY
from gpunode.kubelet.sockets import KUBELET_SOCKET
from gpunode.model import Problem, Severity, Status
from gpunode.runtime.cri import incarnation

log = logging.getLogger(__name__)

CHECK_INTERVAL = 2
RETRY_INTERVAL = 30
# How often a restarting runtime is asked while an allocation waits.
RESTART_INTERVAL = 0.5
# A resource that waits for a rival to go may never register.
REGISTRATION_DEADLINE = 2
# How long an allocation waits for the answer before it gets the direct reply.
ANSWER_DEADLINE = 5
UNKNOWN = "the runtime and kubelet have not been asked yet"


class CdiWatch:
    def __init__(self, root: Root, board: Board, clock: Clock) -> None:
        self._root = root
        self._board = board
        self._clock = clock
        self._obstacle: str | None = UNKNOWN
        self._default_program: str | None = None
        self._sockets: dict[str, object] = {}
        self._has_failed = False
        self._has_ever_answered = False
        self._answers = Latest(0)
        self._is_awaited = asyncio.Event()

    @property
    def is_current(self) -> bool:
        """Whether there is an answer from the runtime and kubelet that are running now."""
        return not self._has_failed and self._are_sockets_unchanged()

    @property
    def obstacle(self) -> str | None:
        """Why CDI cannot be used, or None if it can. A yes does not outlast a restart of either."""
        return UNKNOWN if self._obstacle is None and not self.is_current else self._obstacle

    @property
    def default_program(self) -> str | None:
        """The program of the running runtime's default handler, if it is known."""
        return self._default_program if self._default_program and self.is_current else None

    async def until_current(self) -> None:
        """Has the runtime and kubelet asked at once, and waits a limited time for the answer."""
        await first_of(self._ask_until_answered(), self._clock.sleep(ANSWER_DEADLINE))

    def doubt(self, config: InjectionConfig) -> Problem | None:
        """Returns a warning if the strategy uses CDI although it is known not to work."""
        if not config.needs_cdi or self._obstacle in (None, UNKNOWN):
            return None
        seen = f"the strategy uses CDI, and pods may start without their GPUs: {self._obstacle}"
        fix = "Leave the strategy out, for `auto`, or run `gpunode runtime configure`."
        return Problem("injection.no_cdi", Severity.WARNING, seen, fix)

    async def run(self) -> None:
        # The import alone would hold up the lists of the resources that register later.
        await first_of(self._until_registered(), self._is_awaited.wait())
        from gpunode.runtime.cdi_support import find_support

        while True:
            self._is_awaited.clear()
            kubelet = f"{PLUGIN_DIRECTORY}/{KUBELET_SOCKET}"
            sockets: dict[str, object] = {kubelet: incarnation(self._root, kubelet)}
            support = await find_support(self._root)
            if support.socket:
                sockets[support.socket] = support.incarnation
            if support.obstacle != self._obstacle:
                log.info("CDI: %s", support.obstacle or "the runtime and kubelet take it")
            self._obstacle, self._sockets = support.obstacle, sockets
            self._default_program, self._has_failed = support.default_program, support.has_failed
            self._has_ever_answered |= not support.has_failed
            self._answers.set(self._answers.value + 1)
            self._board.post(cdi_obstacle=support.obstacle)
            retry = [] if support.socket else [self._clock.sleep(RETRY_INTERVAL)]
            await first_of(self._until_outdated(), *retry)

    def _are_sockets_unchanged(self) -> bool:
        unchanged = (incarnation(self._root, path) == was for path, was in self._sockets.items())
        return bool(self._sockets) and all(unchanged)

    async def _ask_until_answered(self) -> None:
        while not self.is_current:
            self._is_awaited.set()
            await self._answers.until(partial(operator.lt, self._answers.value))
            if self._has_failed:
                # A runtime that has answered before is restarting. One that never has would
                # delay every allocation by the whole deadline.
                if not self._has_ever_answered:
                    return
                await self._clock.sleep(RESTART_INTERVAL)

    async def _until_registered(self) -> None:
        await self._board.until(lambda status: status.connected_resources or _stands_by(status))
        is_done = self._board.until(lambda status: status.is_watched or _stands_by(status))
        await first_of(is_done, self._clock.sleep(REGISTRATION_DEADLINE))

    async def _until_outdated(self) -> None:
        while True:
            await first_of(self._clock.sleep(CHECK_INTERVAL), self._is_awaited.wait())
            is_awaited = self._is_awaited.is_set()
            self._is_awaited.clear()
            if not self._are_sockets_unchanged() or (is_awaited and self._has_failed):
                return


def _stands_by(status: Status) -> bool:
    """Whether another plugin serves the GPUs. `gpunode diff` then needs the answer."""
    return status.snapshot.is_shadow or bool(status.rivals)
