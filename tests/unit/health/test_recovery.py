"""When a withdrawn GPU returns, and when it does not."""

import asyncio

import pytest

from gpunode.daemon.control import health_commands
from gpunode.health.gpu_state import OUTAGE_WINDOW_SECONDS
from helpers.rig import LOST, Card


async def outage(rig, card):
    card.failure = LOST
    await rig.poll()
    assert not rig.gpu(card).healthy
    card.failure = None


async def test_each_relapse_lengthens_the_recovery_delay_and_the_third_is_flapping(rig):
    card, waits = rig.cards[0], []
    for _ in range(4):
        await outage(rig, card)
        waits.append(await rig.seconds_until_healthy(card))

    assert [wait and wait // 15 for wait in waits] == [1, 4, 16, None]
    assert waits[0] < 30
    assert rig.withdrawn == {0: "gpu.flapping"}
    await rig.ask("release", card)
    assert rig.withdrawn == {}


async def test_relapses_are_remembered_over_a_restart_and_forgotten_after_a_day(rig):
    card = rig.cards[0]
    await outage(rig, card)
    await rig.seconds_until_healthy(card)
    await rig.restart()
    await outage(rig, card)
    assert await rig.seconds_until_healthy(card) >= 60

    await rig.clock.advance(OUTAGE_WINDOW_SECONDS)
    await outage(rig, card)
    assert await rig.seconds_until_healthy(card) < 30


async def test_a_fault_during_the_recovery_delay_restarts_it_and_is_not_a_relapse(rig):
    for _ in range(6):
        await outage(rig, rig.cards[0])
        await rig.poll(2)
        assert rig.withdrawn == {0: "gpu.recovering"}

    assert await rig.seconds_until_healthy(rig.cards[0]) < 15


async def test_one_outage_with_changing_symptoms_counts_once(rig):
    for _ in range(5):
        rig.nvml_fails = not rig.nvml_fails
        rig.cards[0].failure = LOST
        await rig.poll()
    rig.nvml_fails, rig.cards[0].failure = False, None

    assert await rig.seconds_until_healthy(rig.cards[0]) < 30


async def test_after_a_boot_a_gpu_waits_for_the_fabric_and_has_no_recovery_delay(rig):
    rig.cards[0].reads(fabric_state=2)
    await rig.reboot()
    assert rig.lists[0][rig.cards[0].uuid] is False
    await rig.poll(100)

    rig.cards[0].reads(fabric_state=None)
    await rig.poll(10)
    assert rig.withdrawn == {0: "fabric.not_ready"}, "no reading is not a clean one"

    rig.cards[0].reads(fabric_state=3)
    await rig.poll()
    assert rig.withdrawn == {}


@pytest.mark.parametrize("recovery_action", [None, 0])
async def test_neither_time_nor_a_restart_nor_a_harmless_xid_is_proof(rig, recovery_action):
    card = rig.cards[0]
    card.reads(recovery_action=recovery_action)
    await rig.xid(card, 48, channels=["nvml"])
    await rig.xid(card, 13)
    await rig.clock.advance(10 * OUTAGE_WINDOW_SECONDS)
    await rig.restart()
    await rig.poll(3)

    assert {listing[card.uuid] for listing in rig.lists} == {False}
    assert sum(rig.lists[0].values()) == 3


async def test_a_reboot_is_proof_and_the_very_first_list_is_healthy(rig):
    await rig.xid(rig.cards[0], 48)
    await rig.xid(rig.cards[1], 79)
    await outage(rig, rig.cards[2])

    await rig.reboot()

    assert list(rig.lists[0].values()) == [True] * 4
    assert "the host was rebooted" in rig.snapshot.history[-1].text


@pytest.mark.parametrize(
    ("afterwards", "returns"), [(0, True), (None, False), (2, False), (3, False)]
)
async def test_the_recovery_action_is_proof_only_going_from_reset_to_none(rig, afterwards, returns):
    card = rig.cards[0]
    card.reads(recovery_action=1)
    await rig.xid(card, 48)
    await rig.restart()
    card.reads(recovery_action=afterwards)

    seconds = await rig.seconds_until_healthy(card, limit=60)

    assert (seconds is not None and seconds < 30) is returns


async def test_a_poll_that_began_before_the_driver_asked_proves_nothing(rig):
    card = rig.cards[0]
    card.reads(recovery_action=0)
    await rig.xid(card, 48)
    await rig.xid(
        card, 154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
    )
    card.reads(recovery_action=1)
    await rig.poll(3)

    assert [verdict.problem.id for verdict in rig.gpu(card).verdicts] == [
        "xid.48",
        "recovery.reset",
    ]


async def test_proof_is_not_enough_while_a_remap_is_pending(rig):
    card = rig.cards[0]
    card.reads(remap_pending=True)
    await rig.xid(card, 48)

    assert "stays withdrawn" in (await rig.ask("release", card))["warnings"][0]
    card.reads(remap_pending=False)
    await rig.poll()
    assert rig.withdrawn == {}


async def test_a_release_reports_no_outcome_before_the_gpu_is_read_again(rig, monkeypatch):
    card = rig.cards[0]
    await outage(rig, card)
    # The poll comes later than the release can wait for it.
    monkeypatch.setattr(health_commands, "OUTCOME_TIMEOUT", 1)
    monkeypatch.setattr(rig.pipeline.monitor, "request_poll", lambda: None)

    release = asyncio.create_task(rig.ask("release", card))
    await rig.clock.settle()
    await rig.clock.advance(1)

    assert (await release)["warnings"] == ["GPU 0 has not been polled yet: see `gpunode status`."]
    await rig.poll()
    assert rig.withdrawn == {}


async def test_a_fault_that_comes_again_loses_its_proof(rig):
    card = rig.cards[0]
    card.reads(remap_pending=True)
    await rig.xid(card, 48)
    await rig.ask("release", card)
    await rig.xid(card, 48)
    card.reads(remap_pending=False)
    await rig.poll(3)

    assert rig.withdrawn == {0: "xid.48"}


async def test_a_worn_gpu_stays_out_over_reboots_even_when_the_flag_cannot_be_read(rig):
    card = rig.cards[0]
    card.reads(remap_failed=True, recovery_action=1)
    await rig.poll()
    card.reads(remap_failed=None, recovery_action=0)
    await rig.poll(3)
    await rig.reboot()

    assert (rig.lists[0][card.uuid], rig.withdrawn) == (False, {0: "memory.remap_failed"})


async def test_a_worn_gpu_that_is_released_stays_in_use_over_reboots(rig):
    card = rig.cards[0]
    card.reads(remap_failed=True)
    await rig.poll()

    assert (await rig.ask("release", card))["warnings"] == []
    await rig.reboot()
    await rig.poll(3)
    assert rig.withdrawn == {}


async def test_a_new_gpu_is_clean_and_the_worn_one_is_known_in_any_slot(rig):
    worn = rig.cards[0]
    worn.reads(remap_failed=True)
    await rig.poll()
    worn.reads(remap_failed=None)
    rig.cards[0] = Card(0)
    await rig.reboot()
    assert (len(rig.snapshot.gpus), rig.withdrawn) == (4, {})

    worn.slot, rig.cards[3] = 3, worn
    await rig.reboot()
    assert (len(rig.snapshot.gpus), rig.withdrawn) == (4, {3: "memory.remap_failed"})


async def test_a_source_that_crashes_loses_its_gpus_until_it_is_restarted(rig):
    rig.bug = True
    await rig.poll()
    assert (len(rig.withdrawn), rig.problems) == (4, ["agent.unwatched", "agent.part_failed"])
    assert rig.snapshot.inventories[0].driver.version == "570.1"

    rig.bug = False
    assert await rig.seconds_until_healthy(rig.cards[0]) < 30
    assert rig.problems == []


async def test_a_failed_allocate_withdraws_the_resource_for_longer_each_time(rig):
    waits = []
    for _ in range(4):
        rig.pipeline.allocate_failed("nvidia.com/gpu", "a bug")
        assert len(rig.withdrawn) == 4
        waits.append(await rig.seconds_until_healthy(rig.cards[0], limit=1000))

    assert [wait // 15 for wait in waits] == [1, 4, 16, 64]
    await outage(rig, rig.cards[0])
    assert await rig.seconds_until_healthy(rig.cards[0]) < 30


RESET_REQUEST = "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"


@pytest.mark.parametrize("after_the_reset", [48, 119, None])
async def test_a_reset_proves_nothing_about_a_fault_that_came_after_it(rig, after_the_reset):
    card = rig.cards[0]
    card.reads(recovery_action=0)
    await rig.kill()
    for number, rest in [(48, "DBE"), (154, RESET_REQUEST), (after_the_reset or 13, "again")]:
        await rig.xid(card, number, rest)
    await rig.start()
    await rig.poll(10)

    assert rig.withdrawn == ({0: f"xid.{after_the_reset}"} if after_the_reset else {})


async def test_a_pending_remap_that_can_no_longer_be_read_is_still_pending(rig):
    card = rig.cards[0]
    card.reads(remap_pending=True, recovery_action=1)
    await rig.xid(card, 48)
    card.reads(remap_pending=None, recovery_action=0)
    await rig.poll(10)
    assert 0 in rig.withdrawn

    card.reads(remap_pending=False)
    await rig.poll()
    assert rig.withdrawn == {}


async def test_the_end_of_a_fault_is_recorded_while_another_is_in_its_recovery_delay(rig):
    card = rig.cards[0]
    card.reads(clock_event_reasons=0x40)
    await rig.poll(3)
    await outage(rig, card)
    card.reads(clock_event_reasons=0)
    await rig.poll()

    assert rig.history[-1] == ("cleared", "thermal.slowdown")
