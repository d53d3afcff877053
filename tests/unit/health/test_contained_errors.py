"""The count of uncorrectable ECC errors rises for contained errors too, and may rise late."""

import pytest

from gpunode.health.readings import LATE_READING_SECONDS


async def count_rises(rig, to):
    rig.cards[0].reads(uncorrected_ecc_errors=to)
    await rig.poll(3)


@pytest.mark.parametrize("is_restarted", [False, True])
async def test_an_xid_excuses_one_later_rise_of_the_count(rig, is_restarted):
    await rig.xid(rig.cards[0], 94, channels=["nvml"])
    await rig.poll(4)
    if is_restarted:
        await rig.restart()
    await count_rises(rig, 1)
    assert rig.withdrawn == {}

    await count_rises(rig, 2)
    assert rig.withdrawn == {0: "memory.uncorrected"}


async def test_each_xid_excuses_one_rise_however_many_channels_report_it(rig):
    for _ in range(2):
        await rig.xid(rig.cards[0], 94)
        await rig.poll(2)
    await rig.poll()
    for count in (1, 2):
        await count_rises(rig, count)
    assert rig.withdrawn == {}

    await count_rises(rig, 3)
    assert rig.withdrawn == {0: "memory.uncorrected"}


async def test_an_old_xid_excuses_nothing(rig):
    await rig.xid(rig.cards[0], 94)
    await rig.poll(LATE_READING_SECONDS // 5 + 1)
    await count_rises(rig, 1)

    assert rig.withdrawn == {0: "memory.uncorrected"}
