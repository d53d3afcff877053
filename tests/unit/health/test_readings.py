"""The verdict that each of NVML's readings gets."""

import pytest

from gpunode.health.updates import BOOT_GRACE
from helpers.rig import RESET_REQUIRED


@pytest.mark.parametrize(
    ("reading", "code", "withdrawal"),
    [
        ({"recovery_action": 1}, "recovery.reset", "until-proof"),
        ({"recovery_action": 2}, "recovery.reboot", "until-proof"),
        ({"recovery_action": 3}, "recovery.stop_peer_traffic", "while-seen"),
        ({"recovery_action": 4}, "recovery.reset", "until-proof"),
        ({"recovery_action": 5}, "recovery.imex", "never"),
        ({"recovery_action": 99}, "recovery.unknown", "never"),
        ({"uncorrected_ecc_errors": 1}, "memory.uncorrected", "until-proof"),
        ({"remap_pending": True}, "memory.remap_pending", "never"),
        ({"remap_failed": True}, "memory.remap_failed", "until-release"),
        ({"sram_threshold_exceeded": True}, "memory.sram_worn", "until-release"),
        ({"unrepairable_memory": True}, "memory.unrepairable", "until-release"),
        ({"retirement_pending": True}, "memory.retirement_pending", "never"),
        ({"retired_pages": 60}, "memory.many_retired", "never"),
        ({"fabric_state": 2}, "fabric.not_ready", "while-seen"),
        ({"fabric_state": 3, "fabric_status": 999}, "fabric.not_ready", "while-seen"),
        ({"fabric_state": 3, "fabric_health": 2}, "fabric.degraded", "never"),
        ({"fabric_state": 3, "fabric_health_mask": 0b10_01_10_10}, "fabric.degraded", "never"),
        ({"clock_event_reasons": 0x48}, "thermal.slowdown", "never"),
        ({"clock_event_reasons": 0x88}, "power.slowdown", "never"),
        ({"nvlinks_up": 17}, "nvlink.down", "never"),
        ({"pcie_width": 8}, "pcie.narrow", "never"),
        ({"pcie_generation": 3}, "pcie.slow", "never"),
    ],
)
async def test_each_bad_reading_gets_its_verdict(rig, reading, code, withdrawal):
    await rig.clock.advance(BOOT_GRACE)
    rig.cards[1].reads(**reading)
    await rig.poll(3)

    [verdict] = rig.gpu(rig.cards[1]).verdicts
    assert (verdict.problem.id, verdict.withdrawal, rig.problems) == (code, withdrawal, [code])
    assert rig.withdrawn == ({} if withdrawal == "never" else {1: code})


@pytest.mark.parametrize(
    "reading",
    [
        {"clock_event_reasons": 0x1 | 0x4},
        {"retired_pages": 12},
        {"fabric_state": 0},
        {"fabric_state": 3, "fabric_status": 0, "fabric_health": 1},
        {"fabric_state": 3, "fabric_health_mask": 0b0001_10_10_10_10},
        {"fabric_state": 3, "fabric_health": 1, "fabric_health_mask": 0b01},
        {"gpu_utilization_percent": 0, "pcie_generation": 1, "pcie_width": 2},
        {"nvlinks_up": None, "remap_pending": None, "uncorrected_ecc_errors": None},
    ],
)
async def test_normal_readings_give_no_problem(rig, reading):
    await rig.clock.advance(BOOT_GRACE)
    rig.cards[0].reads(**reading)
    await rig.poll(5)

    assert (rig.problems, rig.history) == ([], [])


@pytest.mark.parametrize(
    ("mask", "detail"),
    [
        (0b0001_10_10_10_01, "bandwidth is degraded"),
        (0b0001_10_10_01_10, "routes are being recovered"),
        (0b0001_10_01_10_10, "a route is unhealthy"),
        (0b0001_01_10_10_10, "it is recovering from an access timeout"),
        (0b0100_10_01_10_10, "a route is unhealthy, its configuration is incorrect (reason 4)"),
    ],
)
async def test_the_fabrics_health_mask_says_what_is_wrong_until_it_is_clean(rig, mask, detail):
    rig.cards[0].reads(fabric_state=3, fabric_health_mask=mask)
    await rig.poll(3)
    [problem] = rig.statuses.value.problems
    assert problem.seen.endswith(f"capacity: {detail}")

    rig.cards[0].reads(fabric_health_mask=0b0001_10_10_10_10)
    await rig.poll()
    assert rig.problems == []


async def test_a_link_is_not_reported_just_after_a_boot_or_for_a_brief_drop(rig):
    card = rig.cards[0]
    await rig.shut_down()
    card.reads(nvlinks_up=0)
    await rig.start()
    await rig.poll(10)
    card.reads(nvlinks_up=18)
    await rig.clock.advance(BOOT_GRACE)
    for links in (0, 0, 18, 0, 0, 18):
        card.reads(nvlinks_up=links)
        await rig.poll()

    assert rig.history == [("rebooted", "host.rebooted")]


async def test_a_links_baseline_survives_a_reboot_until_it_is_released(rig):
    await rig.shut_down()
    rig.cards[0].reads(nvlinks_up=12)
    await rig.start()
    await rig.clock.advance(BOOT_GRACE)
    await rig.poll(3)
    assert rig.statuses.value.problems[0].seen.endswith("12, down from 18")

    await rig.ask("release", rig.cards[0])
    await rig.poll(3)
    assert rig.problems == []


async def test_a_contained_error_excuses_the_count_and_ends_no_earlier_fault(rig):
    contained, earlier = rig.cards[:2]
    earlier.reads(uncorrected_ecc_errors=1)
    await rig.poll(2)
    contained.reads(uncorrected_ecc_errors=1)
    await rig.poll()
    for card in (contained, earlier):
        await rig.xid(card, 94)
    await rig.poll(10)

    assert rig.withdrawn == {1: "memory.uncorrected"}


async def test_nvml_asking_for_a_reset_is_remembered_when_it_answers_again(rig):
    rig.cards[0].reads(recovery_action=0)
    rig.cards[0].failure = RESET_REQUIRED
    await rig.poll()
    rig.cards[0].failure = None
    await rig.poll(20)

    assert rig.withdrawn == {0: "gpu.reset_required"}


async def test_a_library_upgraded_under_the_module_withdraws_though_nvml_answers(rig):
    rig.view = {"library_version": "570.2"}
    await rig.poll()

    assert rig.withdrawn == dict.fromkeys(range(4), "driver.mismatch")
    assert "reboot" in rig.statuses.value.problems[0].fix


async def test_gpus_that_report_no_fabric_state_wait_for_fabric_manager(rig):
    rig.view = {"fabric_manager_runs": False}
    await rig.reboot()
    assert set(rig.withdrawn.values()) == {"fabric.not_ready"}

    rig.view = {"fabric_manager_runs": True}
    await rig.poll()
    assert rig.withdrawn == {}


async def test_a_contained_error_excuses_no_later_one(rig):
    card = rig.cards[0]
    card.reads(uncorrected_ecc_errors=1)
    await rig.xid(card, 94)
    await rig.poll(5)
    await rig.restart()
    assert rig.withdrawn == {}

    card.reads(uncorrected_ecc_errors=2)
    await rig.poll(2)
    assert rig.withdrawn == {0: "memory.uncorrected"}


async def test_a_rising_error_count_does_not_change_the_verdict(rig):
    faults = set()
    for count in range(1, 5):
        rig.cards[0].reads(uncorrected_ecc_errors=count)
        await rig.poll(2)
        faults.add(rig.gpu(rig.cards[0]).fault.seen)
    assert len(faults) == 1


async def test_a_gpu_withdrawn_for_its_link_returns_though_it_is_idle(rig):
    card = rig.cards[0]
    await rig.configure({"code": "pcie.narrow", "withdraw": True})
    await rig.clock.advance(BOOT_GRACE)
    card.reads(pcie_width=8)
    await rig.poll(3)
    card.reads(gpu_utilization_percent=0)
    await rig.poll(10)
    assert rig.withdrawn == {0: "pcie.narrow"}

    card.reads(pcie_width=16, pcie_generation=1)
    assert await rig.seconds_until_healthy(card) < 30
