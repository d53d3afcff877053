"""Reloads the configuration. An invalid file never replaces the configuration in force."""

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
    """Holds the configuration in force, in `configs`, and replaces it on request."""

    def __init__(self, config: Config, load: Callable[[], Config], statuses: StatusStore) -> None:
        self.configs = Watchable(config)
        _log_warnings(config)
        self._load = load
        self._statuses = statuses
        self._simulate_at_start = config.simulate
        self._lock = asyncio.Lock()
        if config.rejection:
            statuses.set_problems("config", _rejected_since_upgrade(config.rejection))

    async def preview(self) -> dict[str, Any]:
        """Returns what a reload would change, without applying it."""
        return self._compare(await in_thread(self._load))

    async def reload(self) -> dict[str, Any]:
        """Applies the file and returns what changed. Raises GpunodeError if the file is invalid."""
        async with self._lock:
            try:
                config = await in_thread(self._load)
            except GpunodeError as error:
                self._statuses.set_problems("config", _rejected(error))
                raise GpunodeError(
                    f"{error}\nThe last valid configuration stays in force."
                ) from None
            changes = self._compare(config)
            self.configs.set(config)
        set_log_level(config.log_level)
        _log_warnings(config)
        log.info("reloaded; changed: %s", ", ".join(changes["changed"]) or "nothing")
        self._statuses.set_problems(
            "config", _RESTART_NEEDED if changes["restart_needed"] else None
        )
        return changes

    def _compare(self, config: Config) -> dict[str, Any]:
        # The document lacks the content of the counters file, so `metrics` is compared as an
        # object.
        before, after = (
            version.as_document() | {"metrics": version.metrics}
            for version in (self.configs.value, config)
        )
        return {
            "changed": [key for key, value in after.items() if value != before[key]],
            "restart_needed": config.simulate != self._simulate_at_start,
        }


async def forget_previous_config(root: Root, configs: Watchable[Config]) -> None:
    """Deletes the settings from before an upgrade, once this version has accepted a file."""
    await configs.until(lambda config: not config.rejection)
    with contextlib.suppress(OSError):
        root.path(PREVIOUS_FILE).unlink()


def _log_warnings(config: Config) -> None:
    for warning in config.warnings:
        log.warning("%s", warning)


_RESTART_NEEDED = Problem(
    problem_ids.CONFIG_RESTART_NEEDED,
    Severity.WARNING,
    "`simulate` has changed, which a reload cannot apply",
    "Run `systemctl restart gpunode`.",
)


def _rejected(error: GpunodeError) -> Problem:
    seen = f"the last valid configuration stays in force: {str(error).splitlines()[0]}"
    fix = "Fix the file and reload. Until the file is fixed, the agent cannot be restarted."
    return Problem(problem_ids.CONFIG_REJECTED, Severity.WARNING, seen, fix)


def _rejected_since_upgrade(error: str) -> Problem:
    seen = f"the settings from before the upgrade stay in force: {error.splitlines()[0]}"
    fix = "Fix the errors that `gpunode config check` reports, and run `systemctl reload gpunode`."
    return Problem(problem_ids.CONFIG_REJECTED, Severity.WARNING, seen, fix)
