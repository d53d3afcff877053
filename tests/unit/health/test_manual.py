"""The operator's commands: quarantine, release, pause and resume."""

import pytest

from gpunode.util.errors import GpunodeError
from helpers.rig import LOST


async def test_a_quarantine_and_its_release_both_survive_reboots_and_resets(rig):
    card = rig.cards[0]
    await rig.ask("quarantine", card, reason="slow\nkernels")
    for action in (1, 0):
        card.reads(recovery_action=action)
        await rig.poll(3)
    await rig.reboot()
    assert rig.lists[0][card.uuid] is False
    assert rig.gpu(card).fault.seen.endswith("quarantined: slow kernels")

    await rig.ask("release", card, reason="retested")
    await rig.reboot()
    assert rig.withdrawn == {}
    assert "retested" in [event.text for event in rig.snapshot.history]


async def test_a_release_is_not_undone_by_the_log_at_a_restart(rig):
    await rig.xid(rig.cards[0], 48)
    await rig.ask("release", rig.cards[0])
    await rig.restart()

    assert list(rig.lists[0].values()) == [True] * 4
    assert rig.gpu(rig.cards[0]).event_counts == {"xid.48": 1}


async def test_no_release_returns_a_gpu_that_cannot_be_read(rig):
    rig.cards[0].failure = LOST
    await rig.poll()
    answer = await rig.ask("release", gpus=None)

    assert answer["actions"] == ["release GPU 0 at 0000:01:00.0 from gpu.unreadable"]
    assert "GPU is lost" in answer["warnings"][0]
    assert rig.withdrawn == {0: "gpu.unreadable"}


@pytest.mark.parametrize("command", ["quarantine", "release", "pause"])
async def test_a_dry_run_changes_nothing(rig, command):
    await rig.xid(rig.cards[0], 48)
    await rig.poll()
    before = rig.withdrawn, rig.history

    answer = await rig.ask(command, *rig.cards, reason="why", seconds=60, dry_run=True)

    assert answer["actions"]
    assert (rig.withdrawn, rig.history) == before


async def test_one_unknown_name_fails_the_whole_request(rig):
    with pytest.raises(GpunodeError, match=r"no GPU is named '9'.*0, 1, 2, 3"):
        await rig.ask("quarantine", gpus=["0", "9"])
    assert rig.withdrawn == {}


async def test_a_pause_stops_the_source_survives_a_restart_and_expires(rig):
    await rig.ask("pause", reason="upgrade", seconds=600)
    await rig.restart()
    await rig.clock.advance(599)
    assert (rig.driver.context, rig.problems) == (None, ["agent.paused"])
    assert (len(rig.withdrawn), rig.snapshot.is_complete) == (4, True)

    await rig.clock.advance(1)
    assert (rig.withdrawn, rig.snapshot.maintenance) == ({}, None)
    assert rig.history == [("paused", "agent.paused"), ("resumed", "agent.resumed")]


async def test_a_reboot_ends_a_pause(rig):
    await rig.ask("pause", reason="upgrade", seconds=600)
    await rig.reboot()
    assert list(rig.lists[0].values()) == [True] * 4


async def test_maintenance_counts_neither_as_an_outage_nor_as_a_repair(rig):
    await rig.xid(rig.cards[0], 48)
    for _ in range(5):
        await rig.ask("pause", reason="upgrade", seconds=600)
        rig.nvml_fails = True
        await rig.ask("resume")
        rig.nvml_fails = False
        await rig.poll()
        assert rig.withdrawn == {0: "xid.48"}


async def test_a_fault_during_a_pause_is_kept(rig):
    await rig.ask("pause", reason="upgrade", seconds=600)
    await rig.xid(rig.cards[1], 79)
    await rig.ask("resume")
    assert rig.withdrawn == {1: "xid.79"}


async def test_releasing_all_skips_missing_and_worn_out_gpus(rig):
    rig.cards[0].reads(remap_failed=True)
    await rig.xid(rig.cards[1], 48)
    rig.cards.pop()
    await rig.poll()

    answer = await rig.ask("release", gpus=None)

    assert rig.withdrawn == {0: "memory.remap_failed", 3: "gpu.missing"}
    assert [warning[:5] for warning in answer["warnings"]] == ["GPU 0", "GPU 3"]


async def test_a_missing_gpu_that_is_back_is_released_and_still_expected(rig):
    card = rig.cards.pop()
    await rig.poll()
    rig.cards.append(card)
    await rig.poll()

    answer = await rig.ask("release", card)
    assert answer["actions"] == ["release GPU 3 at 0000:04:00.0 from gpu.missing"]


async def test_each_reason_for_a_quarantine_stays_in_the_history(rig):
    for reason in ("slow", "ticket 12"):
        await rig.ask("quarantine", rig.cards[0], reason=reason)
    texts = [event.text for event in rig.snapshot.history]
    assert texts == ["quarantined: slow", "quarantined: ticket 12"]
