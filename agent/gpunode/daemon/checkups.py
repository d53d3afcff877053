"""Runs the doctor periodically, for as long as something scrapes the metrics."""

import asyncio
from dataclasses import replace
from functools import partial

from gpunode.config.settings import Config
from gpunode.model import Checkup, Status
from gpunode.util.clock import Clock
from gpunode.util.processes import inherited_environment
from gpunode.util.root import RUNTIME_DIRECTORY, Root
from gpunode.util.state_file import StateFile, StateFileError
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of
from gpunode.util.watchable import Watchable
from gpunode.util.worker_client import python_command

RESULT_FILE = f"{RUNTIME_DIRECTORY}/checkup.json"
# The doctor runs in its own unit, since the agent's unit may not inspect other processes.
UNIT = "gpunode-checkup.service"
DEADLINE = 180


def result_file(root: Root) -> StateFile[Checkup]:
    """Returns the file in which `gpunode checkup` leaves its result for the agent."""
    # The file is private, since the problems name other users' processes.
    return StateFile(root.path(RESULT_FILE), Checkup, format=None, mode=0o600, is_durable=False)


class Checkups:
    """Runs `gpunode checkup` at the configured interval, and puts its result in the status."""

    def __init__(
        self,
        root: Root,
        is_confined: bool,
        configs: Watchable[Config],
        statuses: StatusStore,
        clock: Clock,
    ) -> None:
        self._root = root
        self._configs = configs
        self._statuses = statuses
        self._clock = clock
        direct = python_command("gpunode.cli.main", "--root", str(root.directory), "checkup")
        self._command = ["systemctl", "start", UNIT] if is_confined else direct

    async def run(self) -> None:
        while True:
            interval = self._configs.value.metrics.checkup_interval_seconds
            changed = self._configs.until(partial(_has_other_interval, interval))
            await first_of(self._repeat(interval), changed)

    async def _repeat(self, interval: float) -> None:
        section = self._statuses.checkup
        if not interval:
            section.set(replace(section.value, result=None), notify=False)
            self._statuses.remove_source("checkup")
            await asyncio.Event().wait()
        while True:
            status = await self._statuses.until(_is_due)
            section.set(replace(section.value, scrapes_at_start=status.exporter.scrapes))
            checkup = await self._run_checkup()
            section.set(replace(section.value, result=checkup), notify=False)
            self._statuses.set_source("checkup", checkup is not None, self._clock.now())
            await self._clock.sleep(interval)

    async def _run_checkup(self) -> Checkup | None:
        """Returns the result of one run, or None if it failed or timed out."""
        file = result_file(self._root)
        try:
            file.delete()
            await self._clock.within(DEADLINE, self._run_command())
            return file.load()
        except (OSError, StateFileError):
            return None

    async def _run_command(self) -> None:
        process = await asyncio.create_subprocess_exec(*self._command, env=inherited_environment())
        try:
            await process.wait()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()


def _is_due(status: Status) -> bool:
    """Whether the metrics have been scraped since the last checkup, and a new one may run.

    None runs during a pause, when the host is being changed on purpose.
    """
    is_scraped = status.exporter.scrapes > status.checkup.scrapes_at_start
    return is_scraped and status.snapshot.is_complete and not status.snapshot.maintenance


def _has_other_interval(interval: float, config: Config) -> bool:
    return config.metrics.checkup_interval_seconds != interval
