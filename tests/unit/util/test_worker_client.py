"""Stopping workers, including those that cannot be killed and those whose parent has exited."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import pytest

from gpunode.util.deadline import CHECK_INTERVAL, MAX_DELAY
from gpunode.util.worker_client import (
    EXIT_GRACE,
    MAX_STUCK_WORKERS,
    StuckWorkers,
    WorkerHungError,
    WorkerProcess,
)
from helpers.agent import ENVIRONMENT
from helpers.clock import soon

DEADLINE = 15


async def test_stuck_workers_are_limited_and_one_that_exits_frees_a_place(clock, monkeypatch):
    shared, stuck, kill = StuckWorkers(), [], os.kill
    monkeypatch.setattr(os, "kill", lambda pid, _signal: stuck.append(pid))

    def worker():
        return WorkerProcess(["sleep", "600"], clock, stuck=shared)

    async def ask_until_timeout():
        asking = asyncio.create_task(worker().ask("report", DEADLINE, MAX_DELAY))
        while (seconds := await clock.someone_sleeps(CHECK_INTERVAL, EXIT_GRACE)) != EXIT_GRACE:
            await asyncio.sleep(0.005)
            await clock.advance(seconds)
        await clock.advance(EXIT_GRACE)
        with pytest.raises(WorkerHungError, match="no answer in 15 s"):
            await soon(asking)

    async def really_kill(process):
        kill(process.pid, signal.SIGKILL)
        await soon(process.wait())

    try:
        for _ in range(MAX_STUCK_WORKERS):
            await ask_until_timeout()
        with pytest.raises(WorkerHungError, match=f"processes {stuck[0]}, .* stuck in the kernel"):
            await soon(worker().ask("report", DEADLINE))

        await really_kill(next(iter(shared.processes)))
        await ask_until_timeout()
        assert len(set(stuck)) == MAX_STUCK_WORKERS + 1
    finally:
        for process in shared.processes:
            if process.returncode is None:
                await really_kill(process)


async def test_a_worker_is_stopped_when_its_block_raises(clock):
    command = ["sh", "-c", 'read line; echo "[\\"reply\\", $$]"; read line']
    with contextlib.suppress(KeyError):
        async with WorkerProcess(command, clock) as worker:
            pid = await soon(worker.ask("pid", DEADLINE))
            raise KeyError

    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_worker_whose_parent_has_exited_exits_silently():
    code = "from gpunode.util.worker_server import WorkerServer; WorkerServer().serve(str)"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], env=ENVIRONMENT, **pipes) as worker:
        worker.stdout.close()
        _, stderr = worker.communicate(b"a request\n", DEADLINE)

    assert (worker.returncode, stderr) == (0, b"")
