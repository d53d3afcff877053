"""The configuration in force, which only ever gives way to another good one."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

from gpunode.config.settings import PREVIOUS_FILE, Config
from gpunode.daemon.logs import set_log_level
from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import in_thread
from gpunode.util.watchable import Watchable

log = logging.getLogger(__name__)


class Reloader:
    def __init__(self, config: Config, load: Callable[[], Config], statuses: StatusStore) -> None:
        self.configs = Watchable(config)
        log_warnings(config)
        self._load = load
        self._statuses = statuses
        self._simulating = config.simulate
        self._one_at_a_time = asyncio.Lock()
        if config.rejection:
            statuses.set_problems("config", _rejected_since_upgrade(config.rejection))

    async def preview(self) -> dict[str, Any]:
        return self._compare(await in_thread(self._load))

    async def reload(self) -> dict[str, Any]:
        async with self._one_at_a_time:
            try:
                config = await in_thread(self._load)
            except GpunodeError as error:
                self._statuses.set_problems("config", _rejected(error))
                raise GpunodeError(
                    f"{error}\nThe last good configuration stays in force."
                ) from None
            outcome = self._compare(config)
            self.configs.set(config)
        set_log_level(config.log_level)
        log_warnings(config)
        log.info("reloaded; changed: %s", ", ".join(outcome["changed"]) or "nothing")
        self._statuses.set_problems(
            "config", _RESTART_NEEDED if outcome["restart_needed"] else None
        )
        return outcome

    def _compare(self, config: Config) -> dict[str, Any]:
        # The counters file's content is in no document.
        before, after = (
            c.as_document() | {"metrics": c.metrics} for c in (self.configs.value, config)
        )
        return {
            "changed": [key for key, value in after.items() if value != before[key]],
            "restart_needed": config.simulate != self._simulating,
        }


async def forget_previous_config(root: Root, configs: Watchable[Config]) -> None:
    """Deletes the settings from before an upgrade, once this version has accepted a file."""
    await configs.until(lambda config: not config.rejection)
    with contextlib.suppress(OSError):
        root.path(PREVIOUS_FILE).unlink()


def log_warnings(config: Config) -> None:
    for warning in config.warnings:
        log.warning("%s", warning)


_RESTART_NEEDED = Problem(
    problem_ids.CONFIG_RESTART_NEEDED,
    Severity.WARNING,
    "`simulate` has changed, which a reload cannot apply",
    "Run `systemctl restart gpunode`.",
)


def _rejected(error: GpunodeError) -> Problem:
    seen = f"the last good configuration stays in force: {str(error).splitlines()[0]}"
    fix = "Correct the file and reload: the agent will not start with it as it is."
    return Problem(problem_ids.CONFIG_REJECTED, Severity.WARNING, seen, fix)


def _rejected_since_upgrade(error: str) -> Problem:
    seen = f"the settings from before the upgrade stay in force: {error.splitlines()[0]}"
    fix = "Correct what `gpunode config check` names, and run `systemctl reload gpunode`."
    return Problem(problem_ids.CONFIG_REJECTED, Severity.WARNING, seen, fix)
