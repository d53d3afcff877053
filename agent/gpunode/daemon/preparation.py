"""Loads modules and creates device nodes for a driver that appears while the agent runs."""

import asyncio
import subprocess

from gpunode.host import modules
from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.backoff import Backoff
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.processes import inherited_environment
from gpunode.util.root import Root
from gpunode.util.tasks import first_of, in_thread
from gpunode.vendors.interface import Vendor

PREPARE_UNIT = "gpunode-prepare.service"
# The unit's own timeout is 300 s, but its job may wait in systemd's queue indefinitely.
UNIT_DEADLINE = 330
# How long a request waits for its attempt, which then continues in the background.
REQUEST_TIMEOUT = 3
FIRST_RETRY = 2
MAX_RETRY = 60


class Preparation:
    """Prepares one vendor's devices when its source asks, with one attempt at a time.

    While nothing changes, the attempts back off. A change in the kernel's modules causes a new
    attempt at once.
    """

    def __init__(self, vendor: Vendor, root: Root, clock: Clock, is_confined: bool) -> None:
        self._vendor = vendor
        self._root = root
        self._clock = clock
        self._is_confined = is_confined
        self._attempt: asyncio.Task[None] | None = None
        self._problem: Problem | None = None
        self._fingerprint: object = None
        self._backoff = Backoff(FIRST_RETRY, MAX_RETRY)
        self._next_attempt_at = clock.now()

    async def request(self) -> Problem | None:
        """Starts an attempt if one is due, and returns the problem of the last one that ended.

        It waits only briefly, so that a stuck attempt does not delay polling.
        """
        if self._attempt and not self._attempt.done():
            return self._problem
        fingerprint = modules.fingerprint(self._root)
        overdue = self._clock.now() - self._next_attempt_at
        is_new_situation = fingerprint != self._fingerprint or overdue > MAX_RETRY
        if is_new_situation or overdue >= 0:
            self._fingerprint = fingerprint
            if is_new_situation:
                self._backoff.reset()
            self._next_attempt_at = self._clock.now() + self._backoff.next_delay()
            self._attempt = asyncio.create_task(self._try())
            await first_of(asyncio.wait([self._attempt]), self._clock.sleep(REQUEST_TIMEOUT))
        return self._problem

    async def _try(self) -> None:
        try:
            await in_thread(self._prepare)
        except (GpunodeError, OSError) as error:
            seen = f"the devices could not be prepared: {describe(error)}"
            fix = "Run `gpunode prepare` as root to see each step."
            self._problem = Problem(problem_ids.DEVICES_PREPARE_FAILED, Severity.WARNING, seen, fix)
        else:
            self._problem = None

    def _prepare(self) -> None:
        if self._is_confined:
            run_prepare_unit()
        else:
            list(self._vendor.admin.prepare(dry_run=False))


def run_prepare_unit() -> None:
    """Has systemd run `gpunode prepare`, and raises GpunodeError unless that succeeds."""
    try:
        subprocess.run(
            ["systemctl", "start", PREPARE_UNIT],
            capture_output=True,
            env=inherited_environment(),
            timeout=UNIT_DEADLINE,
            check=True,
        )
    except subprocess.TimeoutExpired:
        raise GpunodeError(f"{PREPARE_UNIT} has not finished: see `systemctl list-jobs`") from None
    except subprocess.CalledProcessError:
        raise GpunodeError(f"{PREPARE_UNIT} failed: see `journalctl -u {PREPARE_UNIT}`") from None
