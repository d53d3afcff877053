"""Finds the moment at which a kubelet that is held at its checkpoint may go on.

Until kubelet has read that file, its sync loop finds the runtime not ready. The loop then logs a
line and sleeps, for 0.1 s at first and twice as long each time, up to 5 s. If kubelet is released
just after a long sleep has begun, it has the rest of that sleep to receive our device lists.
"""

import asyncio
import contextlib
import itertools
import json
import logging
import subprocess
from collections.abc import Sequence

from gpunode.host import programs
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.processes import inherited_environment
from gpunode.util.root import Root

log = logging.getLogger(__name__)

START_MESSAGE = "Started kubelet"
SLEEP_MESSAGE = "Skipping pod synchronization"
FIRST_SLEEP, MAX_SLEEP = 0.1, 5
# The sixth sleep is the first that is long enough. It lasts 3.2 s.
FIRST_LONG_SLEEP = 6
# Kubelet is released only this soon after a sleep has begun.
RELEASE_WINDOW = 0.7
# The loop starts at about the time at which kubelet opens its checkpoint. Without kubelet's log,
# each sleep is taken to begin this much later than that implies, which is half of the sixth sleep.
ESTIMATE_MARGIN = 1.5
# The estimate is not used until journalctl has had this long to print kubelet's first lines.
JOURNAL_SECONDS = 3
MAX_LINE_BYTES = 1024 * 1024


class SyncLoop:
    """Follows the sleeps of one kubelet's sync loop. Times are on the monotonic clock."""

    def __init__(self, root: Root, pid: int, held_at: float, clock: Clock) -> None:
        self.pid = pid
        self._root = root
        self._held_at = held_at
        self._clock = clock
        self._estimate_after = clock.now() + JOURNAL_SECONDS
        # When each sleep began. None if kubelet's log is not in the journal, as under RKE2 or k0s.
        self._logged: list[float] | None = None

    @property
    def has_begun_long_sleep(self) -> bool:
        now = self._clock.now()
        if self._logged is None and now < self._estimate_after:
            return False
        sleeps = estimated_sleeps(self._held_at, now) if self._logged is None else self._logged
        return len(sleeps) >= FIRST_LONG_SLEEP and now - sleeps[-1] < RELEASE_WINDOW

    async def follow_journal(self) -> None:
        """Reads kubelet's lines from the journal, until it is cancelled or the journal fails."""
        try:
            if program := programs.find(self._root, "journalctl"):
                await self._read_journal(program)
        except (OSError, ValueError, KeyError) as error:
            log.warning(
                "kubelet's log cannot be read, so its timing is estimated: %s", describe(error)
            )
        self._logged = None

    async def _read_journal(self, program: str) -> None:
        options = ("--boot", "--follow", "--no-tail", "--output=json", "--output-fields=MESSAGE")
        process = await asyncio.create_subprocess_exec(
            *(self._root.path(program), *options, f"_PID={self.pid}"),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=inherited_environment(),
            limit=MAX_LINE_BYTES,
        )
        assert process.stdout
        try:
            async for line in process.stdout:
                entry = json.loads(line)
                # Other lines prove nothing: a kubelet that logs to a file still prints warnings.
                if START_MESSAGE in str(entry.get("MESSAGE")):
                    self._logged = self._logged or []
                elif SLEEP_MESSAGE in str(entry.get("MESSAGE")):
                    began_at = int(entry["__MONOTONIC_TIMESTAMP"]) / 1e6
                    self._logged = [*(self._logged or ()), began_at]
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()


def estimated_sleeps(held_at: float, now: float) -> Sequence[float]:
    """Returns when each of the sleeps so far has probably begun."""
    lengths = (min(FIRST_SLEEP * 2**count, MAX_SLEEP) for count in itertools.count())
    starts = itertools.accumulate(lengths, initial=held_at + ESTIMATE_MARGIN)
    return list(itertools.takewhile(lambda start: start <= now, starts))
