"""Processes that the real scheduler starves: each runs at idle priority beside a busy loop."""

import asyncio
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from gpunode.doctor.runner import run_checks
from gpunode.model import Check, CheckOptions, Gpu, Severity, Stage
from gpunode.sim.faults import SPIN, CallFault
from gpunode.sim.host import SimulatedHost
from gpunode.sim.profile import find_profile, load_profile
from gpunode.util.deadline import CHECK_INTERVAL, MAX_DELAY
from gpunode.util.root import Root
from gpunode.vendors.nvidia import mps
from gpunode.vendors.nvidia.checks.library import examine_nvml
from gpunode.vendors.nvidia.nvml import client
from gpunode.vendors.nvidia.nvml.reader import DEADLINE
from helpers.agent import ENVIRONMENT
from helpers.clock import ManualClock
from helpers.nvml import LONGEST_POLL_INTERVAL, RunningSource, faulty, problem_ids
from lab.support import run

pytestmark = pytest.mark.slow
CPU = max(os.sched_getaffinity(0))
PINNED = ["taskset", "--cpu-list", str(CPU)]
STARVED = [*PINNED, "chrt", "--idle", "0"]
BUSY_LOOP = ["sh", "-c", "while :; do :; done"]
STARVE_THIS_THREAD = f"""
import os
def starve():
    os.sched_setaffinity(0, [{CPU}])
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
"""


@pytest.fixture
def start(monkeypatch):
    """Starts a process, which ends with the test."""
    # With autogroups, a worker in a session of its own gets a fair share whatever its priority.
    create = asyncio.create_subprocess_exec
    monkeypatch.setattr(
        asyncio,
        "create_subprocess_exec",
        lambda *command, **options: create(*command, **options | {"start_new_session": False}),
    )
    processes = []

    def start(*command):
        processes.append(subprocess.Popen(command))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
    for process in processes:
        process.wait(30)


@pytest.fixture
def clock():
    """A manual clock whose deadlines see what the real scheduler does."""
    return ManualClock()


@pytest.fixture
async def source(root, clock, start):
    source = RunningSource(root, clock)
    await source.start().until_healthy(8, within=1)
    yield source
    await source.stop()


def starve_worker(source, start):
    """Starves the source's worker, and returns the process of the busy loop that does it."""
    [worker] = source.workers
    os.sched_setaffinity(worker, [CPU])
    os.sched_setscheduler(worker, os.SCHED_IDLE, os.sched_param(0))
    return start(*PINNED, *BUSY_LOOP)


async def advance_without_waiting(clock, seconds):
    """Advances the clock without waiting for the workers to respond."""
    for _ in range(round(seconds / CHECK_INTERVAL)):
        await clock.advance(CHECK_INTERVAL)


async def test_a_starved_worker_withdraws_nothing_and_is_reported_until_it_runs_again(
    source, start
):
    busy_loop = starve_worker(source, start)

    await advance_without_waiting(source.clock, LONGEST_POLL_INTERVAL + 6 * DEADLINE)

    assert len(source.inventories) == 1
    assert (source.warnings[-1].id, source.warnings[-1].severity) == (
        "agent.starved",
        Severity.WARNING,
    )
    busy_loop.kill()
    busy_loop.wait(30)
    await source.run_for(LONGEST_POLL_INTERVAL + 1)
    assert [inventory.healthy_count for inventory in source.inventories] == [8, 8, 8]
    assert source.warnings[-1] is None


async def test_the_wait_for_a_starved_worker_times_out_and_reports_a_busy_host(source, start):
    busy_loop = starve_worker(source, start)

    await advance_without_waiting(source.clock, LONGEST_POLL_INTERVAL + MAX_DELAY + 5)
    busy_loop.kill()
    busy_loop.wait(30)
    await source.until_healthy(8, within=5)

    outage = source.inventories[1]
    assert (outage.gpus, problem_ids(outage)) == ((), ["agent.unwatched"])
    assert "the host is too busy" in outage.problems[0].seen


async def test_a_worker_that_spins_in_the_driver_is_stuck_and_not_starved(source, monkeypatch):
    monkeypatch.setattr(client, "MAX_GPU_CPU_SECONDS", 0.3)
    source.inject(CallFault(SPIN, "nvmlDeviceGetTemperature", gpu=2))
    await source.run_for(LONGEST_POLL_INTERVAL - CHECK_INTERVAL)
    [worker], began = source.workers, source.clock.now()

    # It must really use the CPU time that shows it to be spinning.
    while Path(f"/proc/{worker}").exists():
        assert source.clock.now() - began < MAX_DELAY
        await asyncio.sleep(0.03)
        await source.clock.advance(CHECK_INTERVAL)
    await source.until_workers_sleep()

    assert [faulty(inventory) for inventory in source.inventories] == [[], [2]]


def test_the_doctor_says_that_the_host_was_too_busy_and_not_that_nvml_hangs(root, start):
    host = SimulatedHost(root)
    host.install(load_profile(find_profile("t4")))
    list(host.nvidia.admin.prepare(dry_run=False))
    start(*PINNED, *BUSY_LOOP)
    command = [*STARVED, *host.nvidia.worker_command]
    checks = [
        Check(
            Stage.LIBRARY, "NVML", partial(examine_nvml, host.root, command, CheckOptions(timeout))
        )
        for timeout in (2, 4)
    ]

    # One check gives up by itself, and the other outlasts the doctor's time-out.
    problems = run_checks(checks, timeout=3.5)

    found = [(problem.id, problem.severity) for problem in problems]
    assert found == [("doctor.host_busy", Severity.UNCHECKED)] * 2


def test_an_mps_daemon_that_is_starved_is_waited_for(root, start, monkeypatch):
    monkeypatch.setattr(mps, "TIMEOUT", 1.5)
    directory = root / mps.DIRECTORY.lstrip("/") / "GPU-1"
    (directory / "pipe").mkdir(parents=True)
    limits = "set_default_device_pinned_mem_limit 0 1M\nset_default_active_thread_percentage 25\n"
    (directory / "limits").write_text(limits)
    control = root / "usr/bin" / mps.CONTROL
    control.parent.mkdir(parents=True)
    control.write_text("#!/bin/sh\nsleep 2; echo 25.0\n")
    control.chmod(0o755)
    start(*PINNED, *BUSY_LOOP)
    (directory / f"pipe/{mps.CONTROL}.pid").write_text(f"{start(*STARVED, *BUSY_LOOP).pid}\n")

    # If the daemon were judged dead, starting another would fail: this host has no systemctl.
    assert mps.NvidiaMps(Root(root)).keep_running(Gpu("GPU-1", 0, memory_bytes=4 << 20), 4) is None


def test_an_amd_gpu_is_not_called_stuck_because_its_reading_is_starved(root, start):
    SimulatedHost(root).install(load_profile(find_profile("radeon")))
    code = f"""{STARVE_THIS_THREAD}
import hashlib, pathlib, time
from gpunode.vendors.amd import worker
from gpunode.sim.host import SimulatedHost

class Starved(worker.SysfsReader):
    def read_card(self, card):
        starve()
        end = time.monotonic() + 2
        while time.monotonic() < end:
            hashlib.pbkdf2_hmac("sha1", b"", b"", 100)
        return card

worker.READ_DEADLINE = 1.5
host = SimulatedHost(pathlib.Path({str(root)!r}))
print(Starved(host.root).report([host.profile.pci_devices[0].address]).cards[0].failure)
"""
    start(*PINNED, *BUSY_LOOP)

    assert run(sys.executable, "-c", code, env=ENVIRONMENT).stdout == "None\n"


@pytest.mark.parametrize(
    ("blockage", "is_fed"),
    [("starve()\n    while time.monotonic() < end: pass", True), ("time.sleep(2)", False)],
    ids=["starved", "stuck"],
)
def test_the_watchdog_is_fed_for_a_starved_loop_and_not_for_a_stuck_one(start, blockage, is_fed):
    code = f"""{STARVE_THIS_THREAD}
import asyncio, time
from gpunode.util.clock import Clock
from gpunode.daemon.systemd import feed_watchdog

class Notifier:
    watchdog_seconds = 1

    def send(self, message):
        os.write(1, b"fed ")

async def main():
    feeding = asyncio.create_task(feed_watchdog(Notifier(), Clock()))
    await asyncio.sleep(0)
    end = time.monotonic() + 2
    {blockage}
    os._exit(0)

asyncio.run(main())
"""
    if is_fed:
        start(*PINNED, *BUSY_LOOP)

    feeds = run(sys.executable, "-c", code, env=ENVIRONMENT).stdout.split()

    assert (len(feeds) > 1) is is_fed
