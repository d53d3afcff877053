"""GPUs that are missing, moved, replaced or never identified by the driver."""

import pytest

from gpunode.util.errors import GpunodeError
from helpers.rig import LOST, Card, Rig


async def test_a_gpu_that_is_missing_after_a_reboot_stays_listed_until_it_is_released(rig):
    gone = rig.cards.pop(1)
    for _ in range(2):
        await rig.reboot()
        assert rig.withdrawn == {1: "gpu.missing"}
    assert gone.serial in rig.gpu(gone).fault.seen
    assert rig.snapshot.labels["nvidia.com/gpu.count"] == "4"

    assert (await rig.ask("release", gone))["actions"] == ["stop expecting GPU 1 at 0000:02:00.0"]
    await rig.reboot()
    assert (len(rig.snapshot.gpus), rig.problems) == (3, [])


async def test_releasing_a_missing_gpu_keeps_its_faults(rig):
    card = rig.cards[0]
    await rig.ask("quarantine", card)
    rig.cards.remove(card)
    await rig.poll()
    await rig.ask("release", card)

    rig.cards.insert(0, card)
    await rig.reboot()
    assert rig.withdrawn == {0: "gpu.quarantined"}


async def test_a_gpu_that_never_initialises_is_named_with_its_cause(root):
    rig = Rig(root)
    rig.cards[2].listed = False
    await rig.log_kernel_message("NVRM: GPU 0000:03:00.0: RmInitAdapter failed! (0x26:0x56:1474)")
    await rig.start()
    await rig.poll()
    assert (rig.problems, len(rig.lists[0])) == (["gpu.unlisted", "gpu.init_failed"], 3)
    assert (await rig.ask("explain", gpu="03:00.0"))["state"] == "not listed"

    rig.cards[2].listed = True
    await rig.poll()
    assert (rig.problems, len(rig.snapshot.gpus)) == ([], 4)
    assert rig.snapshot.history[0].serial == rig.cards[2].serial
    await rig.kill()


async def test_too_few_gpus_is_a_fault_that_withdraws_none_of_them(rig):
    await rig.configure(expected_gpus=5)
    assert (rig.problems, rig.withdrawn) == (["gpu.too_few"], {})


async def test_no_gpu_is_missing_after_a_renumbered_bus_or_a_cloned_disk(rig):
    rig.cards = [Card(slot) for slot in range(10, 14)]
    await rig.reboot()
    assert (len(rig.snapshot.gpus), rig.problems) == (4, [])


async def test_a_gpu_moved_into_a_missing_ones_slot_does_not_replace_it(rig):
    gone = rig.cards.pop(0)
    rig.cards[-1].slot = 0
    await rig.reboot()
    assert rig.gpu(gone).fault.id == "gpu.missing"


async def test_a_new_gpu_does_not_hide_a_card_that_has_stopped_answering(rig):
    rig.cards[0].listed = False
    rig.cards.append(Card(4))
    await rig.reboot()
    assert rig.withdrawn == {0: "gpu.missing"}


async def test_a_gpu_set_aside_for_a_virtual_machine_is_not_missing(rig):
    rig.cards[3].driver = "vfio-pci"
    await rig.reboot()
    assert (len(rig.snapshot.gpus), rig.problems) == (3, [])


async def test_an_xid_from_before_the_first_poll_goes_to_the_card_that_is_in_the_slot(rig):
    first, second = rig.cards[:2]
    await rig.shut_down()
    first.slot, second.slot = 1, 0
    await rig.xid(first, 48, channels=["log"])
    await rig.start()

    assert (rig.lists[0][first.uuid], rig.lists[0][second.uuid]) == (False, True)


async def test_withdraw_all_withdraws_and_returns_the_gpus_together(rig):
    await rig.configure(withdraw_all=True)
    await rig.xid(rig.cards[0], 13)
    rig.cards[0].reads(remap_pending=True)
    await rig.poll()
    assert rig.withdrawn == {}

    rig.cards[1].failure = LOST
    await rig.poll()
    assert rig.withdrawn == dict.fromkeys(range(4), "gpu.withdrawn_together") | {
        1: "gpu.unreadable"
    }

    rig.cards[1].failure = None
    await rig.seconds_until_healthy(rig.cards[1])
    assert rig.withdrawn == {}


async def test_a_gpu_is_found_by_each_of_its_names(rig):
    card = rig.cards[2]
    names = [card.uuid.upper(), card.serial, "2", card.address, "03:00.0", "00000000:03:00.0"]
    for name in names:
        assert (await rig.ask("explain", gpu=name))["id"] == card.uuid


async def test_an_index_that_two_gpus_have_had_is_refused(rig):
    gone = rig.cards.pop(0)
    await rig.reboot()
    with pytest.raises(GpunodeError, match=f"0 could mean .*{gone.uuid}"):
        await rig.ask("release", gpus=["0"])


async def test_a_new_gpu_in_another_slot_does_not_hide_a_card_that_left_the_bus(rig):
    rig.cards = [*rig.cards[1:], Card(4)]
    await rig.reboot()
    assert rig.withdrawn == {0: "gpu.missing"}


async def test_a_slot_that_is_set_aside_keeps_no_fault(rig):
    rig.cards.append(Card(4, listed=False))
    await rig.log_kernel_message("NVRM: GPU 0000:05:00.0: RmInitAdapter failed! (0x26:0x56:1474)")
    assert "gpu.init_failed" in rig.problems

    rig.cards[4].driver = "vfio-pci"
    await rig.poll()
    assert rig.problems == []


@pytest.fixture
async def lost_at_boot(rig):
    """A known GPU that left the bus during a boot, before the driver had identified it."""
    await rig.shut_down()
    card = rig.cards.pop(1)
    await rig.xid(card, 79, channels=["log"])
    await rig.start()
    assert set(rig.problems) == {"xid.79", "gpu.missing"}
    return card


async def test_a_released_missing_gpu_has_its_slots_fault_when_it_returns(rig, lost_at_boot):
    await rig.ask("release", lost_at_boot)
    assert rig.problems == []

    rig.cards.insert(1, lost_at_boot)
    await rig.poll()
    assert rig.withdrawn == {1: "xid.79"}


async def test_a_slots_fault_is_released_by_its_address_after_its_gpu_has_left(rig, lost_at_boot):
    await rig.ask("release", lost_at_boot)
    await rig.xid(lost_at_boot, 79, channels=["log"])
    assert rig.problems == ["xid.79"]

    await rig.ask("release", gpus=[lost_at_boot.address])
    assert rig.problems == []


async def test_releasing_all_includes_a_slot_whose_gpu_was_never_identified(rig):
    await rig.xid(Card(7), 79, channels=["log"])
    assert rig.problems == ["xid.79"]

    await rig.ask("release", gpus=None)
    assert rig.problems == []
