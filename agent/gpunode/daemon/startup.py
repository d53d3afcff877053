"""Takes the agent's lock before the agent opens a GPU, and keeps it until the agent exits."""

import contextlib
import logging
import time
from collections.abc import Iterator

from gpunode.daemon.agent_lock import AgentLock
from gpunode.daemon.machine import Machine
from gpunode.daemon.systemd import Notifier
from gpunode.host.locks import command_changing_gpus
from gpunode.util.clock import Clock
from gpunode.util.tasks import in_thread

log = logging.getLogger(__name__)

WAIT_INTERVAL = 0.5
RESTORE_INTERVAL = 2


@contextlib.contextmanager
def hold_agent_lock(machine: Machine, notifier: Notifier, clock: Clock) -> Iterator[AgentLock]:
    """Holds the agent's lock while the block runs.

    If a command is changing the GPUs and no pause is in force, this first waits for the command to
    finish. The agent takes its own lock and then checks the command's, and the command does the
    reverse. So when both start at once, at least one of them sees the other.
    """
    lock = AgentLock(machine.root)
    try:
        lock.acquire()
        while (command := command_changing_gpus(machine.root)) and not machine.maintenance(clock):
            lock.release()
            status = f"waiting for {command}, which is changing the GPUs"
            log.info("%s", status)
            # Kubelet must not go on using the previous agent's device lists meanwhile.
            for inherited in notifier.take_stored_sockets():
                inherited.close()
            while command_changing_gpus(machine.root):
                # Report readiness, since installing a driver may outlast systemd's start timeout.
                notifier.send("READY=1", "WATCHDOG=1", f"STATUS={status}")
                time.sleep(WAIT_INTERVAL)
            lock.acquire()
        yield lock
    finally:
        lock.release()


async def keep_lock(lock: AgentLock, clock: Clock) -> None:
    """Restores the lock's files when they are deleted. Raises if another agent took them first."""
    while True:
        await clock.sleep(RESTORE_INTERVAL)
        if not lock.is_intact:
            await in_thread(lock.restore)
