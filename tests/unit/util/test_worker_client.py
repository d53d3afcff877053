"""A child that cannot be killed, as one that is stuck in the driver, and one left alone."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from gpunode.util.deadline import CHECK_INTERVAL, MAX_DELAY
from gpunode.util.worker_client import (
    EXIT_GRACE,
    MAX_STUCK_CHILDREN,
    StuckWorkers,
    WorkerHungError,
    WorkerProcess,
)
from helpers.agent import ENVIRONMENT
from helpers.clock import soon

DEADLINE = 15


async def test_stuck_children_are_capped_and_one_that_dies_makes_room(clock, monkeypatch):
    shared, stuck, kill = StuckWorkers(), [], os.kill
    monkeypatch.setattr(os, "kill", lambda pid, _signal: stuck.append(pid))

    def child():
        return WorkerProcess(["sleep", "600"], clock, stuck=shared)

    async def ask_in_vain():
        asking = asyncio.create_task(child().ask("report", DEADLINE, MAX_DELAY))
        while (seconds := await clock.someone_sleeps(CHECK_INTERVAL, EXIT_GRACE)) != EXIT_GRACE:
            await asyncio.sleep(0.005)
            await clock.advance(seconds)
        await clock.advance(EXIT_GRACE)
        with pytest.raises(WorkerHungError, match="no answer in 15 s"):
            await soon(asking)

    async def let_die(process):
        kill(process.pid, signal.SIGKILL)
        await soon(process.wait())

    try:
        for _ in range(MAX_STUCK_CHILDREN):
            await ask_in_vain()
        with pytest.raises(WorkerHungError, match=f"processes {stuck[0]}, .* stuck in the kernel"):
            await soon(child().ask("report", DEADLINE))

        await let_die(next(iter(shared.processes)))
        await ask_in_vain()
        assert len(set(stuck)) == MAX_STUCK_CHILDREN + 1
    finally:
        for process in shared.processes:
            if process.returncode is None:
                await let_die(process)


def test_a_child_whose_parent_has_gone_ends_without_a_word():
    code = "from gpunode.util.worker_server import WorkerServer; WorkerServer().serve(str)"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], env=ENVIRONMENT, **pipes) as child:
        child.stdout.close()
        _, said = child.communicate(b"a question\n", DEADLINE)

    assert (child.returncode, said) == (0, b"")
