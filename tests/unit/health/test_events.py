"""Which Xids and other kernel messages withdraw a GPU, and how they are counted."""

import pytest

from gpunode.health.gpu_state import MAX_COUNTED_CODES
from gpunode.health.history import MAX_EVENTS


@pytest.mark.parametrize("channel", ["log", "nvml"])
@pytest.mark.parametrize(("number", "action"), [(48, "reset"), (79, "reboot"), (119, "reset")])
async def test_a_fatal_xid_withdraws_that_gpu_alone_with_no_time_passing(
    rig, channel, number, action
):
    await rig.xid(rig.cards[2], number, channels=[channel])

    assert rig.withdrawn == {2: f"xid.{number}"}
    assert rig.gpu(rig.cards[2]).verdicts[0].action == action


@pytest.mark.parametrize("number", [13, 31, 43, 45, 63, 68, 69, 92, 94, 121, 137, 149, 777])
async def test_an_application_or_unknown_xid_is_counted_and_withdraws_nothing(rig, number):
    await rig.xid(rig.cards[1], number)
    await rig.poll()

    assert (rig.withdrawn, rig.problems) == ({}, [])
    assert rig.gpu(rig.cards[1]).event_counts == {f"xid.{number}": 1}
    assert [event.process for event in rig.snapshot.history] == ["trainer (pid 7)"]


async def test_each_event_counts_once_and_none_masks_another(rig):
    card = rig.cards[0]
    await rig.xid(card, 62, channels=["log"])
    for number in (45, 31, 31):
        await rig.xid(card, number)
    await rig.poll(2)
    await rig.xid(card, 31, channels=["nvml"])
    await rig.poll()

    assert rig.gpu(card).event_counts == {"xid.62": 1, "xid.45": 1, "xid.31": 3}
    assert rig.withdrawn == {0: "xid.62"}


async def test_three_reports_of_falling_off_the_bus_are_one_event(rig):
    await rig.xid(rig.cards[0], 79)
    await rig.log_kernel_message("NVRM: GPU 0000:01:00.0: GPU has fallen off the bus.")
    await rig.poll()

    assert rig.gpu(rig.cards[0]).event_counts == {"xid.79": 1}
    assert [(event.code, event.count) for event in rig.snapshot.history] == [("xid.79", 1)]


async def test_an_instance_fault_affects_that_instance_and_a_gpu_fault_affects_all(rig):
    await rig.log_kernel_message("NVRM: Xid (PCI:0000:01:00 GPU-I:05): 109, pid=1, name=a, timeout")
    gpu = rig.gpu(rig.cards[0])
    assert (gpu.fault_of(5).id, gpu.fault_of(6)) == ("xid.109", None)

    await rig.log_kernel_message(
        "NVRM: Xid (PCI:0000:01:00 GPU-I:05): 95, pid=1, name=a, Uncontained"
    )
    assert rig.gpu(rig.cards[0]).fault_of(6).id == "xid.95"

    await rig.xid(rig.cards[0], 79)
    assert {rig.gpu(rig.cards[0]).fault_of(instance).id for instance in (5, 6)} == {"xid.79"}


async def test_a_fatal_pcie_error_withdraws_the_gpus_below_that_bridge(rig):
    error = "pcieport {}: AER: PCIe Bus Error: severity={}, type=Transaction Layer, (Receiver ID)"
    await rig.log_kernel_message(error.format("0000:00:1c.0", "Uncorrected (Fatal)"))
    await rig.log_kernel_message(error.format(rig.cards[0].bridge, "Uncorrectable (Non-Fatal)"))
    await rig.poll()
    assert (rig.withdrawn, rig.gpu(rig.cards[1]).event_counts) == ({}, {"pcie.nonfatal": 1})

    await rig.log_kernel_message(error.format(rig.cards[2].bridge, "Uncorrected (Fatal)"))
    assert rig.withdrawn == {2: "pcie.fatal", 3: "pcie.fatal"}


async def test_a_containment_event_and_its_error_count_as_one_fatal_error(rig):
    port = f"pcieport {rig.cards[0].bridge}"
    await rig.log_kernel_message(f"{port}: DPC: containment event, status:0x1f01 source:0x0000")
    assert rig.withdrawn == {0: "pcie.fatal", 1: "pcie.fatal"}

    await rig.log_kernel_message(f"{port}: PCIe Bus Error: severity=Uncorrected (Fatal), type=Link")
    await rig.poll()
    assert rig.gpu(rig.cards[0]).event_counts == {"pcie.fatal": 1}


async def test_only_a_switch_error_that_takes_the_fabric_down_withdraws(rig):
    error = "nvidia-nvswitch1: SXid (PCI:0000:86:00.0): {}, Fatal, Link 30 LTSSM Fault Up"
    await rig.log_kernel_message(error.format(20034))
    await rig.poll()
    assert (rig.withdrawn, rig.history) == ({}, [("event", "sxid.20034")])

    await rig.log_kernel_message(error.format(23001))
    assert rig.withdrawn == dict.fromkeys(range(4), "sxid.23001")


@pytest.mark.parametrize(
    ("override", "number", "withdrawn"),
    [
        ({"code": "xid.109", "action": "restart-job"}, 109, False),
        ({"code": "xid.48", "withdraw": False}, 48, False),
        ({"code": "xid.94", "action": "reset"}, 94, True),
        ({"code": "xid.777", "action": "replace"}, 777, True),
        ({"code": "xid.*", "action": "reset"}, 778, True),
        ({"code": "xid.*", "action": "reset"}, 13, False),
    ],
)
async def test_an_override_changes_one_code(rig, override, number, withdrawn):
    await rig.configure(override)
    await rig.xid(rig.cards[0], number)
    await rig.poll(20)

    assert bool(rig.withdrawn) is withdrawn


async def test_a_harmless_code_overridden_to_withdraw_does_so_for_one_recovery_delay(rig):
    await rig.configure({"code": "xid.13", "withdraw": True})
    await rig.xid(rig.cards[0], 13)

    assert 15 <= await rig.seconds_until_healthy(rig.cards[0]) <= 20


async def test_a_changed_rule_is_applied_to_an_active_fault(rig):
    await rig.xid(rig.cards[0], 109)
    await rig.configure({"code": "xid.109", "action": "none"})
    assert rig.withdrawn == {}

    await rig.poll()
    assert "its rule was changed" in rig.snapshot.history[-1].text


@pytest.mark.parametrize("code", ["xid.*", "xid.777"])
async def test_a_fault_ends_when_the_override_that_made_it_one_is_removed(rig, code):
    await rig.configure({"code": code, "action": "reset"})
    await rig.xid(rig.cards[0], 777)
    await rig.restart()
    assert rig.withdrawn == {0: "xid.777"}

    await rig.configure()
    assert rig.withdrawn == {}


async def test_a_storm_of_every_code_is_bounded_and_pushes_no_fault_out(rig):
    await rig.xid(rig.cards[0], 48)
    for minute in range(6):
        for number in range(1000 + 100 * minute, 1100 + 100 * minute):
            await rig.xid(rig.cards[1], number, channels=["log"])
            await rig.xid(rig.cards[2], 1000 + number % 100, channels=["log"])
        await rig.clock.advance(61)

    counts = rig.gpu(rig.cards[1]).event_counts
    assert (len(counts), sum(counts.values())) == (MAX_COUNTED_CODES + 1, 600)
    assert len(rig.history) == MAX_EVENTS + 1
    assert rig.history[0] == ("fault", "xid.48")
