"""Runs a worker: a child process that answers requests within deadlines, and can be abandoned.

A call into a hung driver cannot be cancelled, and its process may not even die when killed. So such
calls are made in a worker. Each request is one line of text, and each response is one line of JSON.
The worker may also send notifications at any time.
"""

import asyncio
import contextlib
import json
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from gpunode.util.clock import Clock
from gpunode.util.deadline import Deadline
from gpunode.util.errors import describe
from gpunode.util.processes import inherited_environment
from gpunode.util.tasks import cancel, first_of
from gpunode.util.threads import read_threads

MAX_STUCK_WORKERS = 3
MAX_RESPONSE_BYTES = 4 * 1024 * 1024
EXIT_GRACE = 1
# More than enough turns of the event loop to bring a line from the pipe to its reader.
LOOP_TURNS = 20
# A process raises these signals itself when it crashes. Any other signal was sent to it.
CRASH_SIGNALS = {
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGSYS,
    signal.SIGTRAP,
}


class WorkerError(Exception):
    """The worker gave no response."""


class WorkerHungError(WorkerError):
    """The worker is stuck in a call, either asleep or spinning."""


class WorkerStarvedError(WorkerError):
    """The host gave the worker too little CPU time or memory to respond."""


class WorkerStoppedError(WorkerError):
    """A signal or a debugger stopped the worker."""


class WorkerCrashedError(WorkerError):
    """The worker exited or crashed by itself."""


class WorkerKilledError(WorkerError):
    """Another process or the kernel killed the worker."""


def python_command(module: str, *arguments: str) -> list[str]:
    """Returns a command that runs `module.main(*arguments)` with this process's import path."""
    code = f"import sys; sys.path[:] = {sys.path!r}; import {module} as m; m.main(*sys.argv[1:])"
    return [sys.executable, "-I", "-S", "-c", code, *arguments]


class StuckWorkers:
    """The workers that were killed but have not exited, each with its subject, such as a GPU.

    All the WorkerProcess objects that share one of these also share its limit, which applies to
    each subject separately.
    """

    def __init__(self) -> None:
        self.processes: dict[asyncio.subprocess.Process, object] = {}

    @property
    def subjects(self) -> list[object]:
        return list(self.processes.values())

    def pids(self, subject: object) -> list[int]:
        """Returns the pids of the workers that are still stuck on this subject."""
        self.processes = {
            process: its_subject
            for process, its_subject in self.processes.items()
            if process.returncode is None
        }
        return [
            process.pid for process, its_subject in self.processes.items() if its_subject == subject
        ]


class WorkerProcess:
    """One worker, which is started by the first request and replaced after a failure.

    Use it in `async with` to stop the worker at the end of the block.
    """

    def __init__(
        self,
        command: Sequence[str],
        clock: Clock,
        stderr: int | None = None,
        on_notification: Callable[[Any], None] = lambda _notification: None,
        stuck: StuckWorkers | None = None,
    ) -> None:
        # What the worker is working on. If it cannot be killed, it is counted under this subject.
        self.subject: object = None
        self._deadline: Deadline | None = None
        self._on_notification = on_notification
        self._command = command
        self._stderr = stderr
        self._clock = clock
        self._process: asyncio.subprocess.Process | None = None
        self._stuck = stuck or StuckWorkers()
        self._reading: asyncio.Task[Any] | None = None

    async def __aenter__(self) -> "WorkerProcess":
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.stop()

    async def ask(
        self,
        request: str,
        seconds: float,
        max_delay: float = 0,
        on_delay: Callable[[float], None] | None = None,
    ) -> Any:
        """Sends a request and returns the response, first starting the worker if necessary.

        A worker that fails is stopped, and WorkerError is raised. The time for which a busy host
        delays the worker extends the deadline by up to `max_delay` seconds. `on_delay` is called
        with the total delay as it grows.
        """
        process = self._process or await self._start()
        deadline = self._deadline = Deadline(
            seconds, max_delay, self._clock.now, lambda: read_threads([process.pid])
        )
        try:
            return await first_of(
                self._exchange(process, request), self._enforce_deadline(deadline, on_delay)
            )
        except BaseException as error:
            await self.stop()
            if isinstance(error, ValueError | TypeError):
                raise WorkerError("its process sent an invalid response") from None
            raise

    def restart_deadline(self, seconds: float, cpu_seconds: float = math.inf) -> None:
        """Gives the current request `seconds` from now. Call it when the worker makes progress."""
        if self._deadline:
            self._deadline.restart(seconds, cpu_seconds)

    async def stop(self) -> None:
        """Kills the worker and waits briefly. One that does not exit is recorded as stuck."""
        process, self._process = self._process, None
        if process is None:
            return
        self._stuck.processes[process] = self.subject
        reading, self._reading = self._reading, None
        if process.returncode is None:
            # Process.kill() is avoided, since it may reap the child without asyncio's knowledge.
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        if reading:
            await cancel(reading)
        try:
            await self._clock.within(EXIT_GRACE, process.communicate())
        except TimeoutError:
            # Pipes that outlive the event loop make asyncio print a traceback as a command ends.
            # It has no public way to close them.
            for descriptor in (0, 1):
                process._transport.get_pipe_transport(descriptor).close()  # type: ignore[attr-defined]

    async def _start(self) -> asyncio.subprocess.Process:
        if len(pids := self._stuck.pids(self.subject)) >= MAX_STUCK_WORKERS:
            raise WorkerHungError(f"processes {', '.join(map(str, pids))} are stuck in the kernel")
        try:
            self._process = await asyncio.create_subprocess_exec(
                *self._command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=self._stderr,
                env=inherited_environment(),
                limit=MAX_RESPONSE_BYTES,
                start_new_session=True,
            )
        except OSError as error:
            raise WorkerError(f"its process cannot be started: {describe(error)}") from None
        return self._process

    async def _exchange(self, process: asyncio.subprocess.Process, request: str) -> Any:
        assert process.stdin is not None
        process.stdin.write(f"{request}\n".encode())
        response = await (self._reading or self._read_response(process))
        # Reading continues between requests, so that notifications still arrive.
        self._reading = asyncio.create_task(self._read_response(process))
        return response

    async def _read_response(self, process: asyncio.subprocess.Process) -> Any:
        assert process.stdout is not None
        while line := await process.stdout.readline():
            kind, content = json.loads(line)
            if kind == "reply":
                return content
            self._on_notification(content)
        status = await process.wait()
        cause = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
        is_crash = status >= 0 or -status in CRASH_SIGNALS
        raise (WorkerCrashedError if is_crash else WorkerKilledError)(
            f"its process ended ({cause})"
        )

    async def _enforce_deadline(
        self, deadline: Deadline, on_delay: Callable[[float], None] | None
    ) -> NoReturn:
        while not deadline.has_passed:
            await self._clock.sleep(deadline.interval)
            deadline.check()
            if on_delay:
                on_delay(deadline.delay)
            # If our own loop was delayed, a response or a notification may already be in the pipe.
            for _ in range(LOOP_TURNS if deadline.has_passed else 0):
                await asyncio.sleep(0)
        if deadline.was_stopped:
            raise WorkerStoppedError("its process was stopped by a signal or a debugger")
        if deadline.is_starved:
            waited = f"its process waited {deadline.delay:.0f} s for a CPU or for memory"
            raise WorkerStarvedError(f"the host is too busy, and {waited}")
        raise WorkerHungError(f"no answer in {deadline.seconds:g} s")
