"""The timing of readiness, the watchdog, restarts and device preparation, on a manual clock."""

import asyncio
import errno
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpunode.daemon import systemd
from gpunode.daemon.preparation import REQUEST_TIMEOUT, Preparation
from gpunode.daemon.supervisor import supervise
from gpunode.host.inotify import explain
from gpunode.model import Driver, DriverState, Inventory, Snapshot, Status
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import cancel
from helpers.clock import settle, soon

UNOBSERVED = Inventory("v", "v/gpu")


class Notifications(list):
    watchdog_seconds = 20

    def send(self, *assignments):
        self.extend(assignments)


@pytest.fixture
def statuses():
    return StatusStore(Status(Snapshot((UNOBSERVED,))))


async def test_ready_is_sent_at_the_first_snapshot_even_without_a_driver(statuses, clock):
    sent = Notifications()
    task = asyncio.create_task(systemd.signal_readiness(sent, statuses, clock))
    await settle()
    assert sent == []

    statuses.snapshot.set(Snapshot((replace(UNOBSERVED, driver=Driver(DriverState.WAITING)),)))
    await soon(task)
    assert sent == ["READY=1"]


async def test_ready_is_sent_after_a_minute_at_the_latest(statuses, clock):
    sent = Notifications()
    task = asyncio.create_task(systemd.signal_readiness(sent, statuses, clock))
    await settle()
    await clock.advance(59)
    assert sent == []

    await clock.advance(1)
    await soon(task)
    assert sent == ["READY=1"]


async def test_the_watchdog_is_fed_well_within_its_time(clock):
    sent = Notifications()
    task = asyncio.create_task(systemd.feed_watchdog(sent, clock))
    await settle()
    await clock.advance(5)
    await cancel(task)
    assert sent == ["WATCHDOG=1"] * 2


async def test_a_failing_task_is_restarted_with_backoff_until_it_runs_for_a_while(statuses, clock):
    starts = []

    async def task():
        starts.append(clock.now())
        if len(starts) == 8:
            await clock.sleep(31)
        if len(starts) < 9:
            raise ValueError("a bug")

    supervisor = asyncio.create_task(supervise("task", task, statuses, clock))
    for delay in (1, 2, 4, 8, 16, 30, 30, 31, 1):
        await clock.advance(await clock.someone_sleeps(delay))
    await soon(supervisor)

    assert starts == [0, 1, 3, 7, 15, 31, 61, 91, 123]
    assert statuses.value.problems == ()


async def test_a_failing_preparation_is_reported_and_retried_with_backoff(root, clock):
    attempts = []

    def prepare(dry_run):
        attempts.append(clock.now())
        raise GpunodeError("no such module")

    preparation = Preparation(
        SimpleNamespace(admin=SimpleNamespace(prepare=prepare)),
        Root(root),
        clock,
        is_confined=False,
    )
    for _ in range(15):
        assert "no such module" in (await soon(preparation.request())).seen
        await clock.advance(1)
    assert attempts == [0, 2, 6, 14]


@pytest.mark.parametrize(
    ("script", "deadline", "hint"),
    [("exit 1", 20, "journalctl -u"), ("exec /bin/sleep 60", 0.1, "systemctl list-jobs")],
)
async def test_a_preparing_unit_that_fails_or_never_ends_is_reported(
    root, clock, monkeypatch, script, deadline, hint
):
    (root / "systemctl").write_text(f"#!/bin/sh\n{script}\n")
    (root / "systemctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(root))
    monkeypatch.setattr("gpunode.daemon.preparation.UNIT_DEADLINE", deadline)

    problem = await soon(Preparation(None, Root(root), clock, is_confined=True).request())

    assert hint in problem.seen


async def test_a_stuck_preparation_does_not_block_polling_and_is_not_started_twice(root, clock):
    release, attempts = threading.Event(), threading.Semaphore(0)

    def prepare(dry_run):
        attempts.release()
        return [release.wait(30)]

    preparation = Preparation(
        SimpleNamespace(admin=SimpleNamespace(prepare=prepare)),
        Root(root),
        clock,
        is_confined=False,
    )
    request = asyncio.create_task(preparation.request())
    await clock.advance(await clock.someone_sleeps(REQUEST_TIMEOUT))
    await soon(request)
    await clock.advance(1000)
    await soon(preparation.request())
    release.set()
    assert attempts.acquire(timeout=30)
    assert not attempts.acquire(blocking=False)


@pytest.mark.parametrize(
    ("number", "limit"),
    [
        (errno.EMFILE, "fs.inotify.max_user_instances"),
        (errno.ENOSPC, "fs.inotify.max_user_watches"),
        (errno.ENFILE, "fs.file-max"),
    ],
)
def test_the_limit_that_ran_out_is_named(number, limit):
    assert explain(OSError(number, "")).seen.startswith(limit)
