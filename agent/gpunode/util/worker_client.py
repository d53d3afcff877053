"""A child process that answers questions within deadlines, and can be given up on.

A call into a wedged driver cannot be cancelled, and may not even die when killed. So it is
made in a process of its own: one line in, one JSON line out, and news whenever it has some.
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
from gpunode.util.environment import inherited_environment
from gpunode.util.errors import describe
from gpunode.util.tasks import cancel, first_of
from gpunode.util.threads import read_threads

MAX_STUCK_CHILDREN = 3
MAX_REPLY_BYTES = 4 * 1024 * 1024
EXIT_GRACE = 1
# More than enough turns of the event loop to bring a line from the pipe to its reader.
LOOP_TURNS = 20
# The signals that a process brings on itself. Any other was sent to it.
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
    """The child gave no answer."""


class WorkerHungError(WorkerError):
    """The child is stuck in a call, asleep or spinning."""


class WorkerStarvedError(WorkerError):
    """The host gave the child too little CPU time or memory to answer."""


class WorkerStoppedError(WorkerError):
    """A signal or a debugger stopped the child."""


class WorkerCrashedError(WorkerError):
    """The child ended by its own doing."""


class WorkerKilledError(WorkerError):
    """Another process or the kernel killed the child."""


def python_command(module: str, *arguments: str) -> list[str]:
    """Run `module.main(*arguments)` with our own import path, however we were installed."""
    code = f"import sys; sys.path[:] = {sys.path!r}; import {module} as m; m.main(*sys.argv[1:])"
    return [sys.executable, "-I", "-S", "-c", code, *arguments]


class StuckWorkers:
    """The children that were killed and have not ended, each with what it was working on.

    Whoever shares this shares the cap, which holds for each subject.
    """

    def __init__(self) -> None:
        self.processes: dict[asyncio.subprocess.Process, object] = {}

    @property
    def subjects(self) -> list[object]:
        return list(self.processes.values())

    def pids(self, subject: object) -> list[int]:
        self.processes = {p: s for p, s in self.processes.items() if p.returncode is None}
        return [process.pid for process, own in self.processes.items() if own == subject]


class WorkerProcess:
    def __init__(
        self,
        command: Sequence[str],
        clock: Clock,
        stderr: int | None = None,
        on_news: Callable[[Any], None] = lambda _news: None,
        stuck: StuckWorkers | None = None,
    ) -> None:
        # What the process is working on, which it is counted under if it cannot be killed.
        self.subject: object = None
        self._deadline: Deadline | None = None
        self._on_news = on_news
        self._command = command
        self._stderr = stderr
        self._clock = clock
        self._process: asyncio.subprocess.Process | None = None
        self._stuck = stuck or StuckWorkers()
        self._reading: asyncio.Task[Any] | None = None

    async def ask(
        self,
        question: str,
        seconds: float,
        max_delay: float = 0,
        on_delay: Callable[[float], None] | None = None,
    ) -> Any:
        """Returns the answer, starting the child if none runs. One that fails is not asked again.

        The time for which a busy host holds the child up extends the deadline by up to `max_delay`
        seconds. `on_delay` is told the total as it grows.
        """
        process = self._process or await self._start()
        deadline = self._deadline = Deadline(
            seconds, max_delay, self._clock.now, lambda: read_threads([process.pid])
        )
        try:
            return await first_of(
                self._exchange(process, question), self._enforce(deadline, on_delay)
            )
        except BaseException as error:
            await self.stop()
            if isinstance(error, ValueError | TypeError):
                raise WorkerError("its process gave a garbled answer") from None
            raise

    def restart_deadline(self, seconds: float, cpu_seconds: float = math.inf) -> None:
        """Gives the question under way this long from now, when the child has made progress."""
        if self._deadline:
            self._deadline.restart(seconds, cpu_seconds)

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        self._stuck.processes[process] = self.subject
        reading, self._reading = self._reading, None
        if process.returncode is None:
            # Not Process.kill(), which may reap the child behind asyncio's back.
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
        if len(pids := self._stuck.pids(self.subject)) >= MAX_STUCK_CHILDREN:
            raise WorkerHungError(f"processes {', '.join(map(str, pids))} are stuck in the kernel")
        try:
            self._process = await asyncio.create_subprocess_exec(
                *self._command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=self._stderr,
                env=inherited_environment(),
                limit=MAX_REPLY_BYTES,
                start_new_session=True,
            )
        except OSError as error:
            raise WorkerError(f"its process cannot be started: {describe(error)}") from None
        return self._process

    async def _exchange(self, process: asyncio.subprocess.Process, question: str) -> Any:
        assert process.stdin is not None
        process.stdin.write(f"{question}\n".encode())
        reply = await (self._reading or self._read_reply(process))
        # Reading goes on between questions, for the news.
        self._reading = asyncio.create_task(self._read_reply(process))
        return reply

    async def _read_reply(self, process: asyncio.subprocess.Process) -> Any:
        assert process.stdout is not None
        while line := await process.stdout.readline():
            kind, content = json.loads(line)
            if kind == "reply":
                return content
            self._on_news(content)
        status = await process.wait()
        fate = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
        is_crash = status >= 0 or -status in CRASH_SIGNALS
        raise (WorkerCrashedError if is_crash else WorkerKilledError)(f"its process ended ({fate})")

    async def _enforce(
        self, deadline: Deadline, on_delay: Callable[[float], None] | None
    ) -> NoReturn:
        while not deadline.has_passed:
            await self._clock.sleep(deadline.interval)
            deadline.check()
            if on_delay:
                on_delay(deadline.delay)
            # An answer or news of progress may be in the pipe, if our own loop was held up.
            for _ in range(LOOP_TURNS if deadline.has_passed else 0):
                await asyncio.sleep(0)
        if deadline.was_stopped:
            raise WorkerStoppedError("its process was stopped by a signal or a debugger")
        if deadline.is_starved:
            waited = f"its process waited {deadline.delay:.0f} s for a CPU or for memory"
            raise WorkerStarvedError(f"the host is too busy, and {waited}")
        raise WorkerHungError(f"no answer in {deadline.seconds:g} s")
