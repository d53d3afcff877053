"""Tracks whether the container runtime and kubelet support CDI, across restarts of either."""

import asyncio
import logging
import operator
from collections.abc import Callable
from functools import partial

from gpunode.config.profile import InjectionConfig
from gpunode.kubelet import PLUGIN_DIRECTORY
from gpunode.kubelet.sockets import KUBELET_SOCKET
from gpunode.model import Problem, Severity, Status, problem_ids
from gpunode.runtime.cri import socket_identity
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of
from gpunode.util.watchable import Watchable

log = logging.getLogger(__name__)

CHECK_INTERVAL = 2
# How often to check again while no runtime has been found.
RETRY_INTERVAL = 30
# How often a restarting runtime is queried while an Allocate waits.
RESTART_INTERVAL = 0.5
# The first query waits only this long for the remaining resources to register, since one that has a
# conflicting plugin may never do so.
REGISTRATION_DEADLINE = 2
# How long an Allocate waits for the answer before it is given a response without CDI.
ANSWER_DEADLINE = 5
UNKNOWN = "the container runtime and kubelet have not been checked yet"


class CdiWatch:
    """Queries the runtime and kubelet about CDI, and again whenever either has restarted.

    It calls `on_change` when the snapshot has to be rebuilt to reflect the answer.
    """

    def __init__(
        self,
        root: Root,
        statuses: StatusStore,
        clock: Clock,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_change = on_change
        self._root = root
        self._statuses = statuses
        self._clock = clock
        self._obstacle: str | None = UNKNOWN
        self._default_program: str | None = None
        # The identities of kubelet's and the runtime's sockets at the last query, by path.
        self._sockets: dict[str, object] = {}
        self._has_failed = False
        self._has_ever_answered = False
        self._answers = Watchable(0)
        self._is_awaited = asyncio.Event()

    @property
    def is_current(self) -> bool:
        """Whether there is an answer from the runtime and kubelet that are running now."""
        return not self._has_failed and self._are_sockets_unchanged()

    @property
    def obstacle(self) -> str | None:
        """Why CDI cannot be used, or None if it can. Support is not assumed after a restart."""
        return UNKNOWN if self._obstacle is None and not self.is_current else self._obstacle

    @property
    def default_program(self) -> str | None:
        """The program of the running runtime's default handler, if it is known."""
        return self._default_program if self._default_program and self.is_current else None

    async def until_current(self) -> None:
        """Has the runtime and kubelet queried at once, and waits a limited time for the answer."""
        await first_of(self._ask_until_answered(), self._clock.sleep(ANSWER_DEADLINE))
        # The snapshot may still rely on the answer from before a restart, unless a query has
        # failed since then and `run` has had the snapshot rebuilt.
        if not self._has_failed and not self.is_current:
            self._on_change()

    def warning_for(self, config: InjectionConfig) -> Problem | None:
        """Returns a warning if the strategy uses CDI although it is known not to work."""
        if not config.needs_cdi or self._obstacle in (None, UNKNOWN):
            return None
        seen = f"the injection strategy uses CDI, so pods may start without GPUs: {self._obstacle}"
        fix = "Remove the strategy to get the default, `auto`, or run `gpunode runtime configure`."
        return Problem(problem_ids.INJECTION_NO_CDI, Severity.WARNING, seen, fix)

    async def run(self) -> None:
        # Wait before importing, since the import alone would delay the first device lists.
        await first_of(self._until_registered(), self._is_awaited.wait())
        from gpunode.runtime.cdi_support import find_support

        while True:
            self._is_awaited.clear()
            kubelet = f"{PLUGIN_DIRECTORY}/{KUBELET_SOCKET}"
            sockets: dict[str, object] = {kubelet: socket_identity(self._root, kubelet)}
            support = await find_support(self._root)
            if support.socket:
                sockets[support.socket] = support.socket_identity
            if support.obstacle != self._obstacle:
                log.info("CDI: %s", support.obstacle or "the runtime and kubelet support it")
            has_failed_again = self._has_failed and support.has_failed
            is_unchanged = has_failed_again and support.obstacle == self._obstacle
            self._obstacle, self._sockets = support.obstacle, sockets
            self._default_program, self._has_failed = support.default_program, support.has_failed
            self._has_ever_answered |= not support.has_failed
            self._answers.set(self._answers.value + 1)
            self._statuses.cdi_obstacle.set(support.obstacle)
            # A waiting Allocate resumes only after this call has rebuilt the snapshot. If the
            # runtime never answers, every Allocate causes a query, and must not pay for a rebuild.
            if not is_unchanged:
                self._on_change()
            retry = [] if support.socket else [self._clock.sleep(RETRY_INTERVAL)]
            await first_of(self._until_outdated(), *retry)

    def _are_sockets_unchanged(self) -> bool:
        unchanged = (
            socket_identity(self._root, path) == before for path, before in self._sockets.items()
        )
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
        await self._statuses.until(
            lambda status: status.connected_resources or _has_other_plugin(status)
        )
        is_done = self._statuses.until(
            lambda status: status.is_connected or _has_other_plugin(status)
        )
        await first_of(is_done, self._clock.sleep(REGISTRATION_DEADLINE))

    async def _until_outdated(self) -> None:
        while True:
            await first_of(self._clock.sleep(CHECK_INTERVAL), self._is_awaited.wait())
            is_awaited = self._is_awaited.is_set()
            self._is_awaited.clear()
            if not self._are_sockets_unchanged() or (is_awaited and self._has_failed):
                return


def _has_other_plugin(status: Status) -> bool:
    """Returns whether another plugin advertises the GPUs, when `gpunode diff` needs the answer."""
    return status.snapshot.is_shadow or bool(status.conflicts)
