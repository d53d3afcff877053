"""A child process that answers questions within deadlines, and can be given up on.

A call into a wedged driver cannot be cancelled, and may not even die when killed. So it is
made in a process of its own: one line in, one JSON line out, and news whenever it has some.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from gpunode.base.clock import Clock
from gpunode.base.errors import describe
from gpunode.base.tasks import cancel
from gpunode.host.programs import inherited_environment

MAX_STUCK_CHILDREN = 3
MAX_REPLY_BYTES = 4 * 1024 * 1024
EXIT_GRACE = 1


class ChildError(Exception):
    """The child gave no answer."""


class ChildHungError(ChildError):
    """The child is stuck in a call."""


def python_command(module: str, *arguments: str) -> list[str]:
    """Run `module.main(*arguments)` with our own import path, however we were installed."""
    code = f"import sys; sys.path[:] = {sys.path!r}; import {module} as m; m.main(*sys.argv[1:])"
    return [sys.executable, "-I", "-S", "-c", code, *arguments]


class Stuck:
    """The children that were killed, and have not ended. Whoever shares this shares the cap."""

    def __init__(self) -> None:
        self.processes: list[asyncio.subprocess.Process] = []

    @property
    def pids(self) -> list[int]:
        self.processes = [process for process in self.processes if process.returncode is None]
        return [process.pid for process in self.processes]


class Child:
    def __init__(
        self,
        command: Sequence[str],
        clock: Clock,
        stderr: int | None = None,
        on_news: Callable[[Any], None] = lambda _news: None,
        stuck: Stuck | None = None,
    ) -> None:
        self._on_news = on_news
        self._command = command
        self._stderr = stderr
        self._clock = clock
        self._process: asyncio.subprocess.Process | None = None
        self._stuck = stuck or Stuck()
        self._reading: asyncio.Task[Any] | None = None

    async def ask(self, question: str, deadline: float) -> Any:
        """Start the child if none runs. One that fails to answer is never asked again."""
        process = self._process or await self._start()
        try:
            return await self._clock.within(deadline, self._exchange(process, question))
        except BaseException as error:
            await self.stop()
            if isinstance(error, TimeoutError):
                raise ChildHungError(str(error)) from None
            if isinstance(error, ValueError | TypeError):
                raise ChildError("its process gave a garbled answer") from None
            raise

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        self._stuck.processes.append(process)
        reading, self._reading = self._reading, None
        if process.returncode is None:
            # Not Process.kill(), which may reap the child behind asyncio's back.
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        if reading:
            await cancel(reading)
        with contextlib.suppress(TimeoutError):
            await self._clock.within(EXIT_GRACE, process.communicate())

    async def _start(self) -> asyncio.subprocess.Process:
        if len(pids := self._stuck.pids) >= MAX_STUCK_CHILDREN:
            raise ChildHungError(f"processes {', '.join(map(str, pids))} are stuck in the kernel")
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
            raise ChildError(f"its process cannot be started: {describe(error)}") from None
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
        raise ChildError(f"its process ended ({fate})")
