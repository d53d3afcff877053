"""Has the doctor look at the host now and then, for as long as someone reads the metrics."""

import asyncio
import json
from enum import Enum
from functools import partial

import dacite

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.latest import Latest
from gpunode.base.root import RUNTIME_DIRECTORY, Root
from gpunode.base.tasks import first_of
from gpunode.config.settings import Config
from gpunode.hardware.child import python_command
from gpunode.host.programs import inherited_environment
from gpunode.model import Checkup, Status

RESULT = f"{RUNTIME_DIRECTORY}/checkup.json"
# The agent's own unit may not look into other processes.
UNIT = "gpunode-checkup.service"
DEADLINE = 180


class Checkups:
    def __init__(
        self, root: Root, is_confined: bool, configs: Latest[Config], board: Board, clock: Clock
    ) -> None:
        self._root = root
        self._configs = configs
        self._board = board
        self._clock = clock
        own = python_command("gpunode.cli.main", "--root", str(root.directory), "checkup")
        self._command = ["systemctl", "start", UNIT] if is_confined else own

    async def run(self) -> None:
        while True:
            interval = self._configs.value.metrics.checkup_interval_seconds
            changed = self._configs.until(partial(_has_other_interval, interval))
            await first_of(self._repeat(interval), changed)

    async def _repeat(self, interval: float) -> None:
        if not interval:
            sources = {k: v for k, v in self._board.value.sources.items() if k != "checkup"}
            self._board.note(checkup=None, sources=sources)
            await asyncio.Event().wait()
        while True:
            await self._board.until(_is_wanted)
            self._board.post(is_scraped=False)
            checkup = await self._examine()
            self._board.note(checkup=checkup)
            self._board.note_source("checkup", checkup is not None, self._clock.now())
            await self._clock.sleep(interval)

    async def _examine(self) -> Checkup | None:
        path = self._root.path(RESULT)
        try:
            path.unlink(missing_ok=True)
            await self._clock.within(DEADLINE, self._run_command())
            data = json.loads(path.read_bytes())
            return dacite.from_dict(Checkup, data, dacite.Config(cast=[tuple, Enum]))
        except (OSError, ValueError, dacite.DaciteError):
            return None

    async def _run_command(self) -> None:
        process = await asyncio.create_subprocess_exec(*self._command, env=inherited_environment())
        try:
            await process.wait()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()


def _is_wanted(status: Status) -> bool:
    """Not during a pause, when the host is being changed on purpose."""
    return status.is_scraped and status.snapshot.complete and not status.snapshot.maintenance


def _has_other_interval(interval: float, config: Config) -> bool:
    return config.metrics.checkup_interval_seconds != interval
