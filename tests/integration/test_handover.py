"""One run of the device plugin passes its sockets to the next, under another gRPC library.

The lab tests the same with kubelet, and with systemd's descriptor store in between.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

from gpunode.deviceplugin import handover as handover_module
from gpunode.deviceplugin.conflicts import ConflictWatch
from gpunode.deviceplugin.handover import Handover
from gpunode.deviceplugin.manager import serve_plugins
from gpunode.deviceplugin.metrics import AllocateRecorder
from gpunode.util.clock import Clock
from gpunode.util.tasks import cancel, in_thread
from gpunode.util.watchable import Watchable
from lab.support import wait_for


class Run:
    """The device plugin of one agent."""

    def __init__(self, rig, inherited=(), snapshots=None):
        pipeline, statuses = rig.pipeline, rig.statuses
        self.handover = Handover(Clock())
        self.handover.inherit(inherited)
        recorder = AllocateRecorder(statuses, rig.clock, rig.allocations, pipeline.allocate_failed)
        serving = serve_plugins(
            rig.root,
            snapshots or pipeline.snapshots,
            recorder,
            pipeline.builder.cdi,
            ConflictWatch(rig.root, {}, statuses, Clock()),
            self.handover,
            statuses,
            Clock(),
        )
        self.tasks = [*map(asyncio.create_task, (serving, self.handover.close_when_late()))]

    async def restart(self):
        sockets = await self.handover.detach()
        await self.stop()
        return sockets

    async def stop(self):
        await cancel(*self.tasks)


@pytest.fixture
async def start(rig, kubelet):
    runs = []
    kubelet.start()

    def start(*arguments, **options):
        runs.append(Run(rig, *arguments, **options))
        return runs[-1]

    yield start
    for run in runs:
        await run.stop()


async def blocking(function, *arguments):
    return await in_thread(partial(function, *arguments))


async def watching(kubelet, after=None):
    return await blocking(kubelet.watching, after)


async def until_ended(*sessions):
    await blocking(wait_for, "the end", lambda: all(each.ended for each in sessions))


async def test_an_allocate_in_the_gap_is_answered_and_no_stream_ends_until_a_stop(start, kubelet):
    run, sessions = start(), [await watching(kubelet)]

    for _ in range(3):
        sockets = await run.restart()
        allocation = asyncio.ensure_future(
            blocking(sessions[-1].allocate, sessions[-1].healthy[:1])
        )
        assert not (await asyncio.wait([allocation], timeout=0.2))[0]
        run = start(sockets)
        assert (await allocation)[0].devices
        sessions.append(await watching(kubelet, after=sessions[-1]))
        assert not any(session.ended for session in sessions)

    await run.stop()
    await until_ended(*sessions)
    assert [path.name for path in kubelet.directory.glob("*.sock")] == ["kubelet.sock"]


async def test_no_call_is_lost_whenever_the_restart_comes(start, kubelet):
    run, session = start(), await watching(kubelet)
    is_over = False

    def allocate_without_pause():
        count = 0
        while not is_over:
            count += len(kubelet.sessions[-1].allocate(session.healthy[:1]))
        return count

    with ThreadPoolExecutor() as executor:
        calls = asyncio.wrap_future(executor.submit(allocate_without_pause))
        try:
            for _ in range(20):
                run = start(await run.restart())
                session = await watching(kubelet, after=session)
        finally:
            is_over = True
            count = await calls

    assert count > 0
    assert not any(session.ended for session in kubelet.sessions)


async def test_a_successor_that_is_restarted_before_it_registers_passes_the_sockets_on(
    start, kubelet, rig
):
    first, session = start(), await watching(kubelet)
    starting = Watchable(replace(rig.pipeline.snapshots.value, resources={}, is_preparing=True))

    start(await start(await first.restart(), starting).restart())

    await watching(kubelet, after=session)
    assert not session.ended


@pytest.mark.parametrize("is_preparing", [False, True], ids=["has no such resource", "is late"])
async def test_the_devices_are_withdrawn_if_the_successor(
    start, kubelet, rig, monkeypatch, is_preparing
):
    if is_preparing:
        monkeypatch.setattr(handover_module, "TAKEOVER_DEADLINE", 0.2)
    first, session = start(), await watching(kubelet)
    empty = replace(rig.pipeline.snapshots.value, resources={}, is_preparing=is_preparing)

    start(await first.restart(), Watchable(empty))

    await blocking(wait_for, "the end", lambda: session.ended, 5)


async def test_a_kubelet_that_restarts_in_the_gap_gets_a_new_socket(start, kubelet):
    first, session = start(), await watching(kubelet)
    sockets = await first.restart()
    kubelet.stop()
    kubelet.start()

    start(sockets)

    assert (await watching(kubelet, after=session)).healthy == session.healthy
