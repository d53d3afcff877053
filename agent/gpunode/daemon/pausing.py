"""Pauses the agent, so that it closes the GPUs while a command changes them."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gpunode.daemon.control.client import (
    AgentUnreachableError,
    agent_pid,
    ask_agent,
    is_agent_running,
)
from gpunode.deviceplugin.hold import holder
from gpunode.host.locks import gpu_change_lock
from gpunode.host.processes import describe_processes, processes
from gpunode.util.errors import GpunodeError
from gpunode.util.interrupts import one_interrupt
from gpunode.util.root import Root

# The pause does not expire while its command runs. If the command is killed, the pause ends and the
# GPUs are advertised again after this long.
PAUSE_SECONDS = 600
# This reason distinguishes a command's pause from that of a user or a playbook. It is stored
# in the ledger and matched by other versions, so it must not be reworded.
REASON = "{command} (pid {pid}) is changing the GPUs"
REASON_PATTERN = re.compile(r"gpunode [a-z ]+ \(pid \d+\) is changing the GPUs")
# How long the agent has to answer and to stop its workers.
RELEASE_SECONDS = 30
# How long an agent has to come back, if it is being restarted when the change ends.
RESUME_SECONDS = 15
RETRY_INTERVAL = 0.1


@dataclass(frozen=True)
class AgentPause:
    """Pauses the agent on behalf of one command, which must hold the host's lock."""

    root: Root
    # The command's name, such as "gpunode mig apply".
    command: str
    # Shows the user a message immediately, such as the reason for a wait.
    announce: Callable[[str], None]

    @contextlib.contextmanager
    def paused(self, needs_closed_devices: bool = True) -> Iterator[None]:
        """Runs the block with the agent paused or, if it is stopped, prevented from starting.

        A pause that someone else has set is used and left in place. A worker that was killed but is
        stuck in the kernel still has the devices open. That is an error if `needs_closed_devices`,
        and otherwise a warning.
        """
        has_answered = False
        with (
            gpu_change_lock(self.root, self.command),
            # KeyboardInterrupt is not an Exception, so asyncio and the block do not catch it.
            one_interrupt(KeyboardInterrupt) as ignore_interrupts,
        ):
            try:
                deadline = time.monotonic() + RELEASE_SECONDS
                if has_answered := self._ask_until(deadline, "status") is not None:
                    self._wait_until_paused(deadline)
                    self._wait_for_workers(deadline, needs_closed_devices)
                yield
            finally:
                ignore_interrupts()
                if has_answered:
                    self._resume()

    def end_abandoned(self) -> None:
        """Ends the pause of a command that was killed, if the agent answers."""
        with contextlib.suppress(AgentUnreachableError):
            self._end_command_pause()

    def _wait_until_paused(self, deadline: float) -> None:
        reason = REASON.format(command=self.command, pid=os.getpid())
        while (status := self._ask_until(deadline, "status")) is not None:
            current = _pause_reason(status)
            if current is None or (current != reason and REASON_PATTERN.fullmatch(current)):
                request = {
                    "seconds": PAUSE_SECONDS,
                    "reason": reason,
                    "if_paused_for": current or "",
                }
                self._ask_until(deadline, "pause", **request)
            elif all(driver["state"] == "paused" for driver in status["drivers"]):
                return
            elif time.monotonic() >= deadline:
                raise _refusal(f"the agent has not released the driver within {RELEASE_SECONDS} s")
            else:
                time.sleep(RETRY_INTERVAL)

    def _wait_for_workers(self, deadline: float, needs_closed_devices: bool) -> None:
        """Waits until the agent's workers have exited.

        The agent kills them, but reports that it is paused even while one is still there.
        """
        while workers := _workers(self.root):
            if time.monotonic() >= deadline:
                stuck = f"the agent's worker {workers} is stuck in the driver"
                if needs_closed_devices:
                    raise _refusal(stuck, "Drain the node and reboot it.")
                self.announce(f"warning: {stuck}. Only a reboot will end it.")
                return
            time.sleep(RETRY_INTERVAL)

    def _ask_until(self, deadline: float, command: str, **arguments: Any) -> Any:
        """Returns the answer, or None if no agent runs. Raises if one runs and does not answer."""
        is_announced = False
        while is_agent_running(self.root):
            with contextlib.suppress(AgentUnreachableError):
                return ask_agent(self.root, command, **arguments)
            if is_agent_running(self.root):
                if time.monotonic() >= deadline:
                    raise _refusal("the agent is running, but does not answer, so it is not paused")
                if not is_announced:
                    self.announce("waiting for the agent to answer")
                is_announced = True
                time.sleep(RETRY_INTERVAL)
        return None

    def _resume(self) -> None:
        deadline = time.monotonic() + RESUME_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(AgentUnreachableError):
                return self._end_command_pause()
            time.sleep(RETRY_INTERVAL)
        return self.announce(
            "warning: the agent does not answer, so it may stay paused for up to "
            f"{PAUSE_SECONDS // 60} minutes. Once it answers, run `gpunode resume`."
        )

    def _end_command_pause(self) -> None:
        current = _pause_reason(ask_agent(self.root, "status"))
        if current and REASON_PATTERN.fullmatch(current):
            ask_agent(
                self.root, "resume", reason=f"{self.command} has ended", if_paused_for=current
            )


def _pause_reason(status: dict[str, Any]) -> str | None:
    return (status["maintenance"] or {}).get("reason")


def _workers(root: Root) -> str | None:
    """Returns the names and pids of the agent's workers, or None if there are none.

    They are the agent's children that lead a session of their own, except for the lease holder,
    which opens no GPU.
    """
    try:
        parent = agent_pid(root)
    except AgentUnreachableError:
        # The agent has exited since it reported that it is paused.
        return None
    workers = []
    for process in processes(Root()):
        if fields := process.stat:
            _state, parent_pid, _group, session = fields[:4]
            is_worker = (int(parent_pid), int(session)) == (parent, process.pid)
            is_worker = is_worker and holder.__name__ not in process.read("cmdline")
            if is_worker and not process.has_ended:
                workers.append(process)
    return describe_processes(workers)


def _refusal(
    cause: str, fix: str = "See `systemctl status gpunode`, or stop the agent first."
) -> GpunodeError:
    return GpunodeError(f"{cause}. Nothing was changed. {fix}")
