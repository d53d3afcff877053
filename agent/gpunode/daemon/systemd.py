"""Readiness, the STATUS line and the watchdog. Without systemd, all of it does nothing."""

import logging
import os
from functools import partial

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.tasks import first_of
from gpunode.daemon.summary import headline
from gpunode.model import Snapshot, Status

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


async def signal_readiness(notifier: Notifier, board: Board, clock: Clock) -> None:
    await first_of(board.until(_is_ready), clock.sleep(READY_DEADLINE))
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
    return {"fabric.not_ready"} in reasons or "mig.deferred" in problems


async def feed_watchdog(notifier: Notifier, clock: Clock) -> None:
    """Runs on the event loop, so a loop that is stuck stops the feeding."""
    while notifier.watchdog_seconds:
        notifier.send("WATCHDOG=1")
        await clock.sleep(notifier.watchdog_seconds / 4)


async def show_status(notifier: Notifier, board: Board) -> None:
    while True:
        line = headline(board.value)
        notifier.send(f"STATUS={line}")
        await board.until(partial(_reads_otherwise, line))


def _reads_otherwise(line: str, status: Status) -> bool:
    return headline(status) != line
