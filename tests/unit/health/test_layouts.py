"""A fault in one instance withdraws the whole GPU once that instance is repartitioned."""

import pytest

HALVES = {1: 3, 2: 3}


def withdrawn_instances(rig):
    gpu = rig.gpu(rig.cards[0])
    return {
        partition.instance for partition in gpu.topology.slices if gpu.fault_of(partition.instance)
    }


async def xid_in(rig, instance):
    await rig.log_kernel_message(
        f"NVRM: Xid (PCI:0000:01:00 GPU-I:{instance:02}): 48, pid=1, name=a, DBE"
    )


@pytest.fixture
async def faulty(rig):
    rig.cards[0].set_mig_layout(HALVES)
    await rig.poll()
    await xid_in(rig, 1)
    assert withdrawn_instances(rig) == {1}
    return rig


@pytest.mark.parametrize("how", ["watched", "paused", "stopped"])
@pytest.mark.parametrize(
    "layouts",
    [[{0: 7}], [{1: 1, 2: 2, 3: 4}], [{2: 3, 5: 2}], [None, HALVES], [{}, HALVES]],
    ids=["one partition", "number reused", "instance gone", "MIG off and on", "emptied"],
)
async def test_no_partition_of_a_new_layout_is_healthy_until_a_release(faulty, how, layouts):
    rig, card = faulty, faulty.cards[0]
    for layout in layouts:
        if how == "paused":
            await rig.ask("pause", reason="MIG", seconds=60)
        elif how == "stopped":
            await rig.kill()
        card.set_mig_layout(layout)
        if how == "paused":
            await rig.ask("resume")
        elif how == "stopped":
            await rig.start()
        await rig.poll()
    await rig.restart()

    assert withdrawn_instances(rig) == layouts[-1].keys()
    assert [event for event in rig.history if event[1] == "xid.48"] == [
        ("fault", "xid.48"),
        ("warning", "xid.48"),
    ]
    await rig.ask("release", card)
    assert (withdrawn_instances(rig), rig.withdrawn) == (set(), {})


async def test_a_fault_stays_confined_while_its_instance_is_intact(faulty):
    faulty.cards[0].set_mig_layout({1: 3, 5: 2, 6: 2})
    await faulty.poll()
    await faulty.restart()

    assert withdrawn_instances(faulty) == {1}


async def test_a_fault_in_an_unknown_instance_withdraws_every_partition(faulty):
    await xid_in(faulty, 9)
    assert withdrawn_instances(faulty) == {1, 2}


async def test_a_logged_fault_withdraws_all_of_a_later_layout_if_the_ledger_is_lost(faulty):
    await faulty.kill()
    faulty.store.path.unlink()
    faulty.store.copy.unlink()
    faulty.cards[0].set_mig_layout({1: 1, 2: 4})
    await faulty.start()

    assert withdrawn_instances(faulty) == {1, 2}


async def test_a_release_does_not_cover_a_later_fault_when_the_two_are_merged(faulty):
    card = faulty.cards[0]
    card.reads(remap_pending=True)
    await faulty.ask("release", card)
    await xid_in(faulty, 2)
    card.set_mig_layout({0: 7})
    card.reads(remap_pending=False)
    await faulty.poll(3)

    assert withdrawn_instances(faulty) == {0}
