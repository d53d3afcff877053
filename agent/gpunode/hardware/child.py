"""A child process that answers questions within deadlines, and can be given up on.

A call into a wedged driver cannot be cancelled, and may not even die when killed. So it is
made in a process of its own: one JSON line in, one JSON line out.
"""

import asyncio
import contextlib
import ctypes
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from gpunode.base.clock import Clock
from gpunode.base.errors import describe

MAX_STUCK_CHILDREN = 3
MAX_REPLY_BYTES = 4 * 1024 * 1024
EXIT_GRACE = 1
PR_SET_PDEATHSIG = 1


class ChildError(Exception):
    """The child gave no answer."""


class ChildHungError(ChildError):
    """The child is stuck in a call."""


def python_command(module: str, *arguments: str) -> list[str]:
    """Run `module.main(*arguments)` with our own import path, however we were installed."""
    code = f"import sys; sys.path[:] = {sys.path!r}; import {module} as m; m.main(*sys.argv[1:])"
    return [sys.executable, "-I", "-S", "-c", code, *arguments]


class Child:
    def __init__(self, command: Sequence[str], clock: Clock, stderr: int | None = None) -> None:
        self._command = command
        self._stderr = stderr
        self._clock = clock
        self._process: asyncio.subprocess.Process | None = None
        self._killed: list[asyncio.subprocess.Process] = []

    async def ask(self, question: str, deadline: float) -> Any:
        """Start the child if none runs. One that fails to answer is never asked again."""
        process = self._process or await self._start()
        try:
            return await self._clock.within(deadline, self._exchange(process, question))
        except BaseException as error:
            await self.stop()
            if isinstance(error, TimeoutError):
                raise ChildHungError(str(error)) from None
            if isinstance(error, ValueError):
                raise ChildError("its process gave a garbled answer") from None
            raise

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        self._killed.append(process)
        if process.returncode is None:
            # Not Process.kill(), which may reap the child behind asyncio's back.
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        with contextlib.suppress(TimeoutError):
            await self._clock.within(EXIT_GRACE, process.wait())

    async def _start(self) -> asyncio.subprocess.Process:
        self._killed = [process for process in self._killed if process.returncode is None]
        if len(self._killed) >= MAX_STUCK_CHILDREN:
            pids = ", ".join(str(process.pid) for process in self._killed)
            raise ChildHungError(f"processes {pids} are stuck in the kernel")
        try:
            self._process = await asyncio.create_subprocess_exec(
                *self._command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=self._stderr,
                limit=MAX_REPLY_BYTES,
                start_new_session=True,
            )
        except OSError as error:
            raise ChildError(f"its process cannot be started: {describe(error)}") from None
        return self._process

    @staticmethod
    async def _exchange(process: asyncio.subprocess.Process, question: str) -> Any:
        assert process.stdin is not None
        assert process.stdout is not None
        process.stdin.write(f"{question}\n".encode())
        if reply := await process.stdout.readline():
            return json.loads(reply)
        status = await process.wait()
        fate = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
        raise ChildError(f"its process ended ({fate})")


def answer_questions(answer: Callable[[str], object]) -> None:
    """The child's side: serve the parent until it closes the pipe or dies."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # A driver library may print, so the replies get a descriptor that it does not know.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for question in sys.stdin:
        print(json.dumps(answer(question.strip())), file=replies, flush=True)
