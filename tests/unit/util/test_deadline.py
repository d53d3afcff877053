"""What counts against a deadline, from the scheduler's figures for each kind of wait."""

import asyncio
import sys
import time

import pytest

from gpunode.util.clock import Clock
from gpunode.util.deadline import CHECK_INTERVAL, Deadline
from gpunode.util.threads import ThreadState
from gpunode.util.worker_client import WorkerProcess
from helpers.clock import soon

SECONDS, MAX_DELAY, CPU_SECONDS = 10, 100, 3


def outcome(threads_at, max_delay=MAX_DELAY):
    """Returns when the deadline passes, and whether the threads were starved."""
    now = 0
    deadline = Deadline(SECONDS, max_delay, lambda: now, lambda: dict(enumerate(threads_at(now))))
    deadline.restart(SECONDS, CPU_SECONDS)
    while not deadline.has_passed:
        now += deadline.interval
        deadline.check()
        assert now < 1000
    return now, deadline.is_starved


@pytest.mark.parametrize(
    ("threads_at", "seconds"),
    [
        (lambda t: [ThreadState("S")], SECONDS),
        (lambda t: [ThreadState("D")], SECONDS),
        (lambda t: [ThreadState("R", cpu_seconds=t)], SECONDS),
        (lambda t: [ThreadState("R", cpu_seconds=t / 8)], 8 * CPU_SECONDS),
        (lambda t: [ThreadState("S", run_queue_seconds=t / 2)], 2 * SECONDS),
        (lambda t: [], SECONDS),
    ],
    ids=["asleep", "in the kernel", "spinning", "spinning under load", "polling", "no /proc"],
)
def test_a_stuck_process_is_found_with_or_without_load(threads_at, seconds):
    assert outcome(threads_at) == (pytest.approx(seconds, abs=1), False)


@pytest.mark.parametrize(
    "threads_at",
    [
        lambda t: [ThreadState("R")],
        lambda t: [ThreadState("S", run_queue_seconds=t)],
        lambda t: [ThreadState("D", awaits_memory=True)],
        lambda t: [ThreadState("D", major_faults=int(10 * t))],
        lambda t: [ThreadState("S"), ThreadState("R")],
    ],
    ids=["never run", "queued after each sleep", "one page-in", "many page-ins", "lock holder"],
)
def test_a_starved_process_is_waited_for_up_to_the_bound(threads_at):
    assert outcome(threads_at) == (pytest.approx(MAX_DELAY, abs=1), True)
    assert outcome(threads_at, max_delay=0) == (SECONDS, True)


async def test_time_in_which_the_agent_was_frozen_does_not_count(clock):
    worker = WorkerProcess(
        ["sh", "-c", """read line; sleep 0.3; echo '["reply", 1]'; read line"""], clock
    )
    asking = asyncio.create_task(worker.ask("report", SECONDS, MAX_DELAY))
    await clock.someone_sleeps(CHECK_INTERVAL)

    await clock.advance(3600)

    assert await soon(asking) == 1
    await worker.stop()


async def test_a_response_that_arrived_while_the_agents_loop_was_blocked_is_accepted(root):
    done = root / "answered"
    code = f"""input(); print('["reply", 1]', flush=True); open({str(done)!r}, "w"); input()"""

    class BlockedClock(Clock):
        async def sleep(self, seconds):
            end = time.monotonic() + 30
            time.sleep(seconds)  # noqa: ASYNC251
            while not done.exists() and time.monotonic() < end:
                time.sleep(0.01)  # noqa: ASYNC251

    async with WorkerProcess([sys.executable, "-c", code], BlockedClock()) as worker:
        assert await worker.ask("report", 0.1) == 1
