"""An outage of the driver or of the agent is one event of the host, and counts against no GPU."""

from functools import partial

import pytest

from gpunode.health.attribution import attribute_pods
from gpunode.node.condition import condition_of
from gpunode.node.events import events_of
from helpers.rig import LOST, UNKNOWN, Rig


def nvml_fails(rig, is_on):
    rig.nvml_fails = is_on


def poller_crashes(rig, is_on):
    rig.bug = is_on


def library_differs(rig, is_on):
    rig.view = {"library_version": "570.2"} if is_on else {}


def control_node_is_gone(rig, is_on):
    rig.view = {"missing_nodes": frozenset({"/dev/nvidiactl"})} if is_on else {}


def every_call_fails(rig, is_on):
    for card in rig.cards:
        card.failure = UNKNOWN if is_on else None


def fabric_manager_stops(rig, is_on):
    rig.view = {"fabric_manager_runs": not is_on}


async def interrupt(rig, cause=nvml_fails):
    cause(rig, True)
    await rig.poll()
    assert len(rig.withdrawn) == len(rig.cards)
    cause(rig, False)


async def lose_and_find(rig, card):
    card.failure = LOST
    await rig.poll()
    card.failure = None


@pytest.mark.parametrize(
    ("cause", "code"),
    [
        (nvml_fails, "driver.failed"),
        (poller_crashes, "agent.unwatched"),
        (library_differs, "driver.mismatch"),
        (control_node_is_gone, "devices.missing"),
        (every_call_fails, "gpu.unreadable"),
        (fabric_manager_stops, "fabric.not_ready"),
    ],
)
async def test_each_outage_is_one_event_and_counts_against_no_gpu(rig, cause, code):
    for _ in range(5):
        await interrupt(rig, cause)
        assert await rig.seconds_until_healthy(rig.cards[0], limit=50) is not None

    assert rig.withdrawn == {}
    assert rig.history == [("fault", code), ("recovered", code)] * 5
    assert {(event.gpu_id, len(event.gpus)) for event in rig.snapshot.history} == {(None, 4)}
    events = events_of(rig.snapshot.history, rig.clock.wall_time())
    assert [event.count for event in events] == [5, 5]
    await lose_and_find(rig, rig.cards[0])
    assert await rig.seconds_until_healthy(rig.cards[0]) < 30


@pytest.mark.parametrize("cause", [nvml_fails, control_node_is_gone])
async def test_a_hosts_only_gpu_is_not_blamed_either(root, cause):
    rig = await Rig(root, count=1).start()
    for _ in range(5):
        await interrupt(rig, cause)
        assert await rig.seconds_until_healthy(rig.cards[0], limit=30) is not None
    await rig.kill()


async def test_an_outage_stays_one_over_new_symptoms_a_relapse_and_a_restart(rig):
    await interrupt(rig, library_differs)
    await interrupt(rig)
    await rig.poll()
    assert rig.problems == ["gpu.recovering"]
    rig.nvml_fails = True
    await rig.restart()
    await interrupt(rig, every_call_fails)
    await interrupt(rig)
    await rig.poll(6)

    assert rig.history == [("fault", "driver.mismatch"), ("recovered", "driver.mismatch")]


@pytest.mark.parametrize(
    ("cause", "code"), [(nvml_fails, "driver.failed"), (every_call_fails, "gpu.unreadable")]
)
async def test_an_outage_and_a_gpus_own_fault_have_separate_recovery_delays(rig, cause, code):
    card = rig.cards[0]
    for _ in range(2):
        await lose_and_find(rig, card)
        await rig.seconds_until_healthy(card)
    await lose_and_find(rig, card)
    await rig.poll(40)
    await interrupt(rig, cause)
    assert rig.withdrawn[0] == code
    assert 30 < await rig.seconds_until_healthy(card) < 50

    await interrupt(rig)
    assert await rig.seconds_until_healthy(card) < 30


@pytest.mark.parametrize("cause", [nvml_fails, library_differs])
async def test_a_dead_gpus_fault_is_recorded_once_across_outages(rig, cause):
    rig.cards[3].failure = LOST
    await rig.poll()
    for _ in range(3):
        await interrupt(rig, cause)
        await rig.poll(6)

    own = [(event.code, event.count) for event in rig.snapshot.history if event.gpu_id]
    assert (own, len(rig.history), rig.withdrawn) == (
        [("gpu.unreadable", 1)],
        7,
        {3: "gpu.unreadable"},
    )


async def test_a_gpu_that_does_not_return_with_the_others_gets_its_own_event(rig):
    await interrupt(rig, every_call_fails)
    rig.cards[2].failure = LOST
    await rig.poll(6)

    assert [(event.kind, event.gpu_id) for event in rig.snapshot.history] == [
        ("fault", None),
        ("fault", rig.cards[2].uuid),
        ("recovered", None),
    ]


async def test_a_gpu_that_is_slow_to_return_from_each_outage_is_not_flapping(rig):
    for _ in range(5):
        await interrupt(rig)
        await lose_and_find(rig, rig.cards[0])
        assert await rig.seconds_until_healthy(rig.cards[0], limit=30) is not None


async def test_a_flapping_gpu_is_detected_between_outages_of_the_host(rig):
    for _ in range(4):
        await interrupt(rig)
        await rig.poll()
        await lose_and_find(rig, rig.cards[0])
        await rig.poll(52)

    assert rig.withdrawn == {0: "gpu.flapping"}


async def test_the_outage_event_and_the_condition_name_the_pods_of_every_gpu(rig):
    await interrupt(rig)
    pods = {(card.uuid, None): [f"ml/job-{card.slot // 2}"] for card in rig.cards}
    rig.pipeline.monitor.update_ledger(partial(attribute_pods, {1}, pods))

    assert rig.snapshot.history[0].pods == ("ml/job-0", "ml/job-1")
    assert "Affected: ml/job-0, ml/job-1." in condition_of(rig.snapshot).message
    assert len(await rig.ask("events", gpu="2")) == 1
