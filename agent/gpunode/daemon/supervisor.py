"""One part's failure stays with that part."""

import logging
from collections.abc import Awaitable, Callable

from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.status_store import StatusStore

log = logging.getLogger(__name__)

FIRST_RESTART = 1
MAX_RESTART = 30


async def supervise(
    name: str, run: Callable[[], Awaitable[None]], statuses: StatusStore, clock: Clock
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
        statuses.set_problems(
            f"supervisor of {name}",
            Problem(problem_ids.AGENT_PART_FAILED, Severity.FAULT, seen, fix),
        )
        if clock.now() - started > MAX_RESTART:
            delay = FIRST_RESTART
        await clock.sleep(delay)
        delay = min(2 * delay, MAX_RESTART)
        statuses.set_problems(f"supervisor of {name}")
