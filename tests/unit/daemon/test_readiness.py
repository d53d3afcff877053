"""When the agent lets kubelet start on a host whose fabric is slow to come up."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpunode.daemon.systemd import READY_DEADLINE, signal_readiness
from gpunode.model import HoldStatus, Status
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import cancel
from gpunode.vendors.nvidia.mig import deferral
from helpers.rig import LOST


@pytest.fixture
async def watch_readiness(rig):
    """Starts the readiness signal. The list it returns gets the GPUs' health at READY=1."""
    tasks = []

    async def start(statuses):
        seen = []

        def send(_assignment):
            seen.append([gpu.healthy for gpu in statuses.value.snapshot.gpus])

        signal = signal_readiness(SimpleNamespace(send=send), statuses, rig.clock)
        tasks.append(asyncio.create_task(signal))
        await rig.clock.settle()
        return seen

    yield start
    await cancel(*tasks)


def set_fabric_state(cards, state):
    for card in cards:
        card.reads(fabric_state=state)


@pytest.mark.parametrize("withdraw_all", [False, True])
async def test_ready_is_sent_once_the_last_gpu_has_joined_the_fabric(
    rig, watch_readiness, withdraw_all
):
    await rig.configure(withdraw_all=withdraw_all)
    await rig.shut_down()
    set_fabric_state(rig.cards, 1)
    at_ready = await watch_readiness((await rig.start()).statuses)
    set_fabric_state(rig.cards[:3], 3)
    await rig.poll(3)
    assert at_ready == []

    set_fabric_state(rig.cards, 3)
    await rig.poll()

    assert at_ready == [[True] * 4]


async def test_ready_is_not_sent_before_the_admission_hold_is_in_place(rig, watch_readiness):
    statuses = StatusStore(Status(rig.statuses.value.snapshot, hold=HoldStatus(is_starting=True)))
    at_ready = await watch_readiness(statuses)
    assert at_ready == []

    statuses.hold.set(HoldStatus())
    await rig.clock.settle()

    assert len(at_ready) == 1


async def test_a_fabric_that_never_starts_delays_kubelet_only_until_the_deadline(
    rig, watch_readiness
):
    set_fabric_state(rig.cards, 2)
    await rig.reboot()
    at_ready = await watch_readiness(rig.statuses)
    await rig.clock.advance(READY_DEADLINE - 1)
    assert at_ready == []

    await rig.clock.advance(1)

    assert at_ready == [[False] * 4]


async def test_gpus_that_the_fabric_would_not_bring_back_are_not_waited_for(rig, watch_readiness):
    set_fabric_state(rig.cards, 2)
    rig.cards[0].reads(remap_failed=True)
    rig.cards[1].failure = LOST
    await rig.reboot()
    at_ready = await watch_readiness(rig.statuses)
    assert at_ready == []

    set_fabric_state(rig.cards[2:], 3)
    await rig.poll()

    assert at_ready == [[False, False, True, True]]


async def test_ready_is_sent_at_once_if_kubelet_is_already_connected(rig, watch_readiness):
    set_fabric_state(rig.cards, 2)
    await rig.reboot()
    at_ready = await watch_readiness(rig.statuses)

    rig.statuses.connected_resources.set(frozenset({"nvidia.com/gpu"}))
    await rig.clock.settle()

    assert at_ready == [[False] * 4]


async def test_ready_also_waits_for_mig_devices_that_wait_for_the_fabric(rig, watch_readiness):
    [inventory] = rig.snapshot.inventories
    problems = tuple(deferral.problems({rig.cards[0].address}, inventory))
    waiting = replace(rig.snapshot, inventories=(replace(inventory, problems=problems),))
    at_ready = await watch_readiness(statuses := StatusStore(Status(waiting)))
    assert at_ready == []

    statuses.snapshot.set(rig.snapshot)
    await rig.clock.settle()

    assert at_ready == [[True] * 4]
