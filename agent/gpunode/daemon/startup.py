"""The agent's hold on the host, from before it opens a GPU until it ends."""

import contextlib
import logging
import time
from collections.abc import Iterator

from gpunode.daemon.instance import AgentLock
from gpunode.daemon.machine import Machine
from gpunode.daemon.systemd import Notifier
from gpunode.host.locks import command_changing_gpus
from gpunode.util.clock import Clock
from gpunode.util.tasks import in_thread

log = logging.getLogger(__name__)

WAIT_INTERVAL = 0.5
RESTORE_INTERVAL = 2


@contextlib.contextmanager
def sole_agent(machine: Machine, notifier: Notifier, clock: Clock) -> Iterator[AgentLock]:
    """Takes the agent's lock, after any change of the GPUs that would not find the agent paused.

    The agent takes its lock and then looks for the command's, and the command does the reverse. So
    when both start at once, at least one of them sees the other.
    """
    lock = AgentLock(machine.root)
    try:
        lock.acquire()
        while (command := command_changing_gpus(machine.root)) and not machine.maintenance(clock):
            lock.release()
            status = f"waiting for {command}, which is changing the GPUs"
            log.info("%s", status)
            while command_changing_gpus(machine.root):
                # Ready, since a driver's installation may outlast the time that a start may take.
                notifier.send("READY=1", "WATCHDOG=1", f"STATUS={status}")
                time.sleep(WAIT_INTERVAL)
            lock.acquire()
        yield lock
    finally:
        lock.release()


async def keep_lock(lock: AgentLock, clock: Clock) -> None:
    """Puts back the lock's files when they are deleted. Raises if another agent was quicker."""
    while True:
        await clock.sleep(RESTORE_INTERVAL)
        if not lock.is_intact:
            await in_thread(lock.restore)
