"""Restarts a task that fails, so that its failure does not affect the agent's other tasks."""

import logging
from collections.abc import Awaitable, Callable

from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.backoff import Backoff
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.status_store import StatusStore

log = logging.getLogger(__name__)

FIRST_RESTART_DELAY = 1
MAX_RESTART_DELAY = 30


async def supervise(
    name: str, run: Callable[[], Awaitable[None]], statuses: StatusStore, clock: Clock
) -> None:
    """Runs a task until it returns. Each failure is reported, and the task is started again."""
    backoff = Backoff(FIRST_RESTART_DELAY, MAX_RESTART_DELAY)
    while True:
        started = clock.now()
        try:
            return await run()
        except Exception as error:
            log.exception("%s failed", name)
            seen = f"the agent's {name} failed: {describe(error)}"
        fix = "The agent restarts this task automatically. See `journalctl -u gpunode` for details."
        statuses.set_problems(
            f"supervisor of {name}",
            Problem(problem_ids.AGENT_PART_FAILED, Severity.FAULT, seen, fix),
        )
        if clock.now() - started > MAX_RESTART_DELAY:
            backoff.reset()
        await clock.sleep(backoff.next_delay())
        statuses.set_problems(f"supervisor of {name}")
