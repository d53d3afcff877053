"""Asking the runtime about CDI waits until kubelet has every resource's list."""

import asyncio

import pytest

from gpunode.base.board import Board
from gpunode.base.root import Root
from gpunode.base.tasks import cancel
from gpunode.daemon.offers.cdi_watch import ANSWER_DEADLINE, REGISTRATION_DEADLINE, CdiWatch
from gpunode.model import Inventory, Resource, Snapshot, Status
from gpunode.runtime import cdi_support
from helpers.clock import settle

NAMES = ("v/whole", "v/shared")


@pytest.fixture
def board():
    resources = {name: Resource(name, Inventory("v", name)) for name in NAMES}
    return Board(Status(Snapshot(resources=resources)))


@pytest.fixture
async def asked(root, board, clock, monkeypatch):
    """When the runtime was asked about CDI, given that the first resource has registered."""
    times = []

    async def find_support(_root):
        times.append(clock.now())
        return cdi_support.Support(None)

    monkeypatch.setattr(cdi_support, "find_support", find_support)
    task = asyncio.create_task(CdiWatch(Root(root), board, clock).run())
    board.post(connected_resources=frozenset(NAMES[:1]))
    await settle()
    yield times
    await cancel(task)


async def test_the_runtime_is_asked_once_the_last_resource_has_registered(board, clock, asked):
    await clock.advance(REGISTRATION_DEADLINE / 2)
    board.post(connected_resources=frozenset(NAMES))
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
