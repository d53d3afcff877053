"""Readiness, the STATUS line and the watchdog. Without systemd, all of it does nothing."""

import contextlib
import logging
import os
import threading
import time
from functools import partial
from pathlib import Path

from gpunode.daemon.control.views import headline
from gpunode.model import Snapshot, Status, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.deadline import MAX_DELAY
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of
from gpunode.util.threads import run_queue_seconds

log = logging.getLogger(__name__)

# Kubelet's start waits for ours, and a wedged driver must not keep the node out of the cluster.
READY_DEADLINE = 60


def is_confined() -> bool:
    """The shipped unit says so. It leaves privileged work to its companion units."""
    return "GPUNODE_CONFINED" in os.environ


class Notifier:
    def __init__(self) -> None:
        self._notify = None
        self.watchdog_seconds = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
        if "NOTIFY_SOCKET" in os.environ:
            try:
                from systemd.daemon import notify
            except ImportError:
                log.warning("cannot tell systemd that we are ready: install gpunode[systemd]")
            else:
                self._notify = notify

    def send(self, *assignments: str) -> None:
        if self._notify:
            try:
                self._notify("\n".join(" ".join(each.split()) for each in assignments))
            except OSError as error:
                log.warning("cannot notify systemd: %s", error)


async def signal_readiness(notifier: Notifier, statuses: StatusStore, clock: Clock) -> None:
    await first_of(statuses.until(_is_ready), clock.sleep(READY_DEADLINE))
    notifier.send("READY=1")


def _is_ready(status: Status) -> bool:
    """Whether waiting longer would not improve the first list that kubelet gets.

    Kubelet refuses a returning pod whose device is not Healthy in that list. If it has a list
    already, it was running before the agent, and there is nothing to hold back.
    """
    snapshot = status.snapshot
    return snapshot.complete and (bool(status.connected_resources) or not _awaits_fabric(snapshot))


def _awaits_fabric(snapshot: Snapshot) -> bool:
    """Whether a GPU or its slices lack nothing but the fabric."""
    reasons = ({v.problem.id for v in gpu.verdicts if v.withdraws} for gpu in snapshot.gpus)
    problems = {problem.id for problem in snapshot.hardware_problems}
    return {problem_ids.FABRIC_NOT_READY} in reasons or problem_ids.MIG_DEFERRED in problems


async def feed_watchdog(notifier: Notifier, clock: Clock) -> None:
    """Feeds systemd's watchdog from the event loop, so that a loop that is stuck stops feeding."""
    if not notifier.watchdog_seconds:
        return
    backup = BackupFeeder(notifier)
    backup.start()
    try:
        while True:
            notifier.send("WATCHDOG=1")
            backup.fed_at = time.monotonic()
            await clock.sleep(notifier.watchdog_seconds / 4)
    finally:
        backup.is_unwanted.set()


class BackupFeeder(threading.Thread):
    """Feeds the watchdog while the event loop is late only because a busy host does not run it.

    A restart would take the GPUs from kubelet, and needs more CPU time than carrying on does.
    """

    def __init__(self, notifier: Notifier) -> None:
        super().__init__(daemon=True)
        self.fed_at = time.monotonic()
        self.is_unwanted = threading.Event()
        self._notifier = notifier
        self._seconds = notifier.watchdog_seconds

    def run(self) -> None:
        # The event loop runs in the main thread, whose ID is the process's. The file stays open,
        # since after each system call this thread has to wait for the starved one to yield.
        path = Path(f"/proc/self/task/{os.getpid()}/schedstat")
        with contextlib.suppress(FileNotFoundError), path.open("rb") as schedstat:
            then, waited_then = time.monotonic(), 0.0
            while not self.is_unwanted.wait(self._seconds / 8):
                waited = run_queue_seconds(os.pread(schedstat.fileno(), 128, 0).decode())
                now = time.monotonic()
                is_starved = waited - waited_then > (now - then) / 2
                if is_starved and self._seconds / 4 < now - self.fed_at < MAX_DELAY:
                    self._notifier.send("WATCHDOG=1")
                then, waited_then = now, waited


async def show_status(notifier: Notifier, statuses: StatusStore) -> None:
    while True:
        line = headline(statuses.value)
        notifier.send(f"STATUS={line}")
        await statuses.until(partial(_reads_otherwise, line))


def _reads_otherwise(line: str, status: Status) -> bool:
    return headline(status) != line
