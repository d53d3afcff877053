"""Talks to systemd, if it started the agent: readiness, status, watchdog and descriptor store."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Iterable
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

# Kubelet is ordered to start after the agent is ready. The wait has this limit, so that a hung
# driver cannot keep the node out of the cluster.
READY_DEADLINE = 60
# The problems that are normal early in a boot, and end by themselves once the GPUs' fabric is up.
# The first withdraws a GPU, and the second means that its partitions have not been created yet.
GPU_AWAITS_FABRIC = problem_ids.FABRIC_NOT_READY
PARTITIONS_AWAIT_FABRIC = problem_ids.MIG_DEFERRED
# The name of our sockets in systemd's descriptor store. gpunode.service uses it too.
STORE_NAME = "kubelet"


def is_confined() -> bool:
    """Whether the agent runs in the packaged unit, which leaves privileged work to other units."""
    return "GPUNODE_CONFINED" in os.environ


class Notifier:
    """Sends sd_notify(3) messages. Without systemd it does nothing."""

    def __init__(self) -> None:
        self._notify = self._listen_fds = None
        self.watchdog_seconds = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
        if "NOTIFY_SOCKET" in os.environ:
            try:
                from systemd.daemon import listen_fds, notify
            except ImportError:
                log.warning("cannot report readiness to systemd: install gpunode[systemd]")
            else:
                self._notify, self._listen_fds = notify, listen_fds

    def take_stored_sockets(self) -> list[socket.socket]:
        """Returns the sockets that the previous agent stored, and removes them from the store.

        From then on they close when this process dies, as its own sockets do.
        """
        descriptors = self._listen_fds() if self._listen_fds else []
        if descriptors:
            self.send("FDSTOREREMOVE=1", f"FDNAME={STORE_NAME}")
        return [socket.socket(fileno=descriptor) for descriptor in descriptors]

    def store_sockets(self, sockets: Iterable[socket.socket]) -> None:
        """Has systemd keep the sockets open, and pass them to the next agent that it starts."""
        for each in sockets:
            self.send("FDSTORE=1", f"FDNAME={STORE_NAME}", descriptor=each.fileno())

    def send(self, *assignments: str, descriptor: int | None = None) -> None:
        """Sends assignments such as `READY=1`, each reduced to a single line."""
        if self._notify:
            message = "\n".join(" ".join(assignment.split()) for assignment in assignments)
            try:
                self._notify(message, **({} if descriptor is None else {"fds": [descriptor]}))
            except OSError as error:
                log.warning("cannot notify systemd: %s", error)


async def signal_readiness(notifier: Notifier, statuses: StatusStore, clock: Clock) -> None:
    """Reports READY=1 when kubelet may start, or after READY_DEADLINE at the latest."""
    await first_of(statuses.until(_is_ready), clock.sleep(READY_DEADLINE))
    notifier.send("READY=1")


def _is_ready(status: Status) -> bool:
    """Whether the first device list that kubelet would get is as good as it will be.

    Kubelet refuses a returning pod whose device is not Healthy in that list. If kubelet already has
    a list, it was running before the agent, and waiting gains nothing. The leases of the admission
    hold must be in place too.
    """
    snapshot = status.snapshot
    if not snapshot.is_complete or status.hold.is_starting:
        return False
    return bool(status.connected_resources) or not _awaits_fabric(snapshot)


def _awaits_fabric(snapshot: Snapshot) -> bool:
    """Whether a GPU or its partitions are waiting only for the fabric."""
    reasons = (
        {verdict.problem.id for verdict in gpu.verdicts if verdict.withdraws}
        for gpu in snapshot.gpus
    )
    problems = {problem.id for problem in snapshot.hardware_problems}
    return {GPU_AWAITS_FABRIC} in reasons or PARTITIONS_AWAIT_FABRIC in problems


async def feed_watchdog(notifier: Notifier, clock: Clock) -> None:
    """Pings systemd's watchdog from the event loop, so that the pings stop if the loop is stuck."""
    if not notifier.watchdog_seconds:
        return
    backup = BackupWatchdogThread(notifier)
    backup.start()
    try:
        while True:
            notifier.send("WATCHDOG=1")
            backup.fed_at = time.monotonic()
            await clock.sleep(notifier.watchdog_seconds / 4)
    finally:
        backup.stop_requested.set()


class BackupWatchdogThread(threading.Thread):
    """Pings the watchdog while the event loop is late only because the host is short of CPU time.

    A restart would not help: it would take the GPUs from kubelet, and would need more CPU time than
    continuing does.
    """

    def __init__(self, notifier: Notifier) -> None:
        super().__init__(daemon=True)
        self.fed_at = time.monotonic()
        self.stop_requested = threading.Event()
        self._notifier = notifier
        self._seconds = notifier.watchdog_seconds

    def run(self) -> None:
        # The event loop runs in the main thread, whose ID is the process's. The file is kept open
        # to save system calls: after each one, this thread must wait for the starved thread to
        # release Python's global lock.
        path = Path(f"/proc/self/task/{os.getpid()}/schedstat")
        with contextlib.suppress(FileNotFoundError), path.open("rb") as schedstat:
            checked_at, waited_before = time.monotonic(), 0.0
            while not self.stop_requested.wait(self._seconds / 8):
                waited = run_queue_seconds(os.pread(schedstat.fileno(), 128, 0).decode())
                now = time.monotonic()
                is_starved = waited - waited_before > (now - checked_at) / 2
                if is_starved and self._seconds / 4 < now - self.fed_at < MAX_DELAY:
                    self._notifier.send("WATCHDOG=1")
                checked_at, waited_before = now, waited


async def show_status(notifier: Notifier, statuses: StatusStore) -> None:
    """Keeps the line that `systemctl status gpunode` shows up to date."""
    while True:
        line = headline(statuses.value)
        notifier.send(f"STATUS={line}")
        await statuses.until(partial(_has_other_headline, line))


def _has_other_headline(line: str, status: Status) -> bool:
    return headline(status) != line
