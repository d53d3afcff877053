"""Asking the runtime about CDI waits until kubelet has every resource's list."""

import asyncio

import pytest

from gpunode.model import Inventory, Resource, Snapshot, Status
from gpunode.resources.injection.cdi_watch import (
    ANSWER_DEADLINE,
    CHECK_INTERVAL,
    REGISTRATION_DEADLINE,
    CdiWatch,
)
from gpunode.runtime import cdi_support
from gpunode.runtime.cri import socket_identity
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import cancel
from helpers.clock import settle

NAMES = ("v/whole", "v/shared")


@pytest.fixture
def board():
    resources = {name: Resource(name, Inventory("v", name)) for name in NAMES}
    return StatusStore(Status(Snapshot(resources=resources)))


@pytest.fixture
async def asked(root, board, clock, monkeypatch):
    """When the runtime was asked about CDI, given that the first resource has registered."""
    times = []

    async def find_support(_root):
        times.append(clock.now())
        return cdi_support.Support(None)

    monkeypatch.setattr(cdi_support, "find_support", find_support)
    task = asyncio.create_task(CdiWatch(Root(root), board, clock).run())
    board.connected_resources.set(frozenset(NAMES[:1]))
    await settle()
    yield times
    await cancel(task)


async def test_the_runtime_is_asked_once_the_last_resource_has_registered(board, clock, asked):
    await clock.advance(REGISTRATION_DEADLINE / 2)
    board.connected_resources.set(frozenset(NAMES))
    await settle()
    assert asked == [REGISTRATION_DEADLINE / 2]


async def test_a_resource_that_never_registers_delays_that_only_for_a_while(clock, asked):
    await clock.advance(REGISTRATION_DEADLINE)
    assert asked == [REGISTRATION_DEADLINE]


@pytest.mark.parametrize(("delay", "has_cdi"), [(1, True), (ANSWER_DEADLINE + 1, False)])
async def test_an_allocation_has_the_runtime_asked_at_once_and_waits_a_limited_time(
    root, board, clock, monkeypatch, delay, has_cdi
):
    async def find_support(_root):
        await clock.sleep(delay)
        return cdi_support.Support(None)

    monkeypatch.setattr(cdi_support, "find_support", find_support)
    watch = CdiWatch(Root(root), board, clock)
    task, waiting = map(asyncio.create_task, (watch.run(), watch.until_current()))
    await settle()
    assert not waiting.done()

    await clock.advance(min(delay, ANSWER_DEADLINE))

    assert (waiting.done(), watch.obstacle is None) == (True, has_cdi)
    await cancel(task)


class Runtime:
    """A runtime that takes CDI devices for as long as its socket exists."""

    def __init__(self, root):
        self.socket, self.questions = root / "runtime.sock", 0

    async def find_support(self, root):
        self.questions += 1
        if not (run := socket_identity(root, "/runtime.sock")):
            return cdi_support.Support("it does not answer", has_failed=True)
        return cdi_support.Support(None, "/runtime.sock", run)


@pytest.fixture
def runtime(root, monkeypatch):
    runtime = Runtime(root)
    monkeypatch.setattr(cdi_support, "find_support", runtime.find_support)
    return runtime


@pytest.fixture
async def watch(root, board, clock):
    watch = CdiWatch(Root(root), board, clock)
    task = asyncio.create_task(watch.run())
    yield watch
    await cancel(task)


async def allocate(watch):
    waiting = asyncio.create_task(watch.until_current())
    await settle()
    return waiting


@pytest.mark.parametrize("returns", ["before the allocation", "during it"])
async def test_an_allocation_gets_cdi_after_the_runtime_restarts(runtime, watch, clock, returns):
    runtime.socket.touch()
    await allocate(watch)
    runtime.socket.unlink()
    await clock.advance(CHECK_INTERVAL)
    assert watch.obstacle == "it does not answer"

    if returns == "before the allocation":
        runtime.socket.touch()
    assert not watch.is_current
    waiting = await allocate(watch)
    if returns == "during it":
        await clock.advance(2)
        assert not waiting.done()
        runtime.socket.touch()
        await clock.advance(1)

    assert (waiting.done(), watch.obstacle) == (True, None)


async def test_a_runtime_that_never_answers_is_asked_once_for_each_allocation(runtime, watch):
    for count in (1, 2):
        assert (await allocate(watch)).done()
        assert runtime.questions == count
