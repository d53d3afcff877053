"""One part's failure stays with that part."""

import logging
from collections.abc import Awaitable, Callable

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.errors import describe
from gpunode.model import Problem, Severity

log = logging.getLogger(__name__)

FIRST_RESTART = 1
MAX_RESTART = 30


async def supervise(
    name: str, run: Callable[[], Awaitable[None]], board: Board, clock: Clock
) -> None:
    """Run a part until it returns, starting it again each time that it fails."""
    delay = FIRST_RESTART
    while True:
        started = clock.now()
        try:
            return await run()
        except Exception as error:
            log.exception("%s failed", name)
            seen = f"the agent's {name} failed: {describe(error)}"
        fix = "It restarts by itself. `journalctl -u gpunode` has the details."
        board.report(
            f"supervisor of {name}", Problem("agent.part_failed", Severity.FAULT, seen, fix)
        )
        if clock.now() - started > MAX_RESTART:
            delay = FIRST_RESTART
        await clock.sleep(delay)
        delay = min(2 * delay, MAX_RESTART)
        board.report(f"supervisor of {name}")
