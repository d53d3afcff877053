"""NVLinks and PCIe lanes that are missing from the start, or that MIG has turned off."""

import pytest

from gpunode.health.updates import BOOT_GRACE
from helpers.rig import Rig

JOINED = {"fabric_state": 3, "fabric_status": 0}


@pytest.fixture
async def new_host(root):
    """A host on which the agent has never run."""
    rig = Rig(root)
    for card in rig.cards:
        card.reads(nvlink_count=18, pcie_max_width=16)
    yield rig
    await rig.kill()


async def link_warnings(rig):
    await rig.clock.advance(BOOT_GRACE)
    await rig.poll(3)
    return [
        problem.seen
        for problem in rig.statuses.value.problems
        if problem.id.startswith(("nvl", "pcie"))
    ]


@pytest.mark.parametrize("links_up", [17, 0])
@pytest.mark.parametrize(("reading", "view"), [(JOINED, {}), ({}, {"fabric_manager_runs": True})])
async def test_on_switches_a_link_that_never_came_up_is_reported(new_host, reading, view, links_up):
    new_host.view = view
    for card in new_host.cards:
        card.reads(**reading)
    new_host.cards[2].reads(nvlinks_up=links_up)

    [warning] = await link_warnings(await new_host.start())

    assert warning.startswith("GPU 2")
    assert warning.endswith(f": {links_up} of 18")


@pytest.mark.parametrize(
    ("reading", "links_up"),
    [({}, [0, 0, 0, 0]), ({}, [12, 12, 0, 0]), (JOINED, [0]), (JOINED, [0, 0])],
    ids=["no bridges", "one bridged pair", "guest with one GPU", "guest without NVLink"],
)
async def test_links_that_are_not_connected_are_not_reported(new_host, reading, links_up):
    del new_host.cards[len(links_up) :]
    for card, count in zip(new_host.cards, links_up, strict=True):
        card.reads(nvlinks_up=count, **reading)

    assert await link_warnings(await new_host.start()) == []


@pytest.mark.parametrize(
    ("slot_width", "utilization", "details"),
    [(16, 90, ["8 of 16"]), (32, 90, ["8 of 16"]), (16, 0, []), (8, 90, []), (None, 90, [])],
)
async def test_a_card_is_expected_to_use_the_lanes_that_it_and_its_slot_have(
    new_host, slot_width, utilization, details
):
    card = new_host.cards[0]
    card.reads(pcie_width=8, gpu_utilization_percent=utilization)
    new_host.view = {"slot_widths": {card.address: slot_width}}

    warnings = await link_warnings(await new_host.start())

    assert [warning.rpartition(": ")[2] for warning in warnings] == details


async def test_release_accepts_a_missing_link_but_not_the_loss_of_another(new_host):
    card = new_host.cards[0]
    card.reads(nvlinks_up=17, **JOINED)
    assert len(await link_warnings(await new_host.start())) == 1

    await new_host.ask("release", card)
    await new_host.reboot()
    assert await link_warnings(new_host) == []

    card.reads(nvlinks_up=16)
    [warning] = await link_warnings(new_host)
    assert warning.endswith(": 16, down from 17")


async def test_a_link_that_was_released_and_then_repaired_is_no_longer_listed_as_accepted(new_host):
    card = new_host.cards[0]
    card.reads(nvlinks_up=17, **JOINED)
    await new_host.start()
    card.reads(pcie_generation=3)
    assert len(await link_warnings(new_host)) == 2
    await new_host.ask("release", card)

    card.reads(nvlinks_up=18, pcie_generation=5)
    await new_host.poll()

    assert not (await new_host.ask("explain", gpu=card.uuid))["waived"]


async def test_mig_ends_the_warning_for_its_own_gpu_on_switches_until_it_is_off_again(rig):
    partitioned, whole = rig.cards[:2]
    for card in (partitioned, whole):
        card.reads(nvlinks_up=12, **JOINED)
    assert len(await link_warnings(rig)) == 2

    partitioned.mig_mode = True
    partitioned.reads(nvlinks_up=0)
    assert [warning[:5] for warning in await link_warnings(rig)] == ["GPU 1"]

    partitioned.mig_mode = False
    assert (await link_warnings(rig))[0].endswith(": 0, down from 18")


async def test_without_switches_mig_takes_the_links_of_the_gpus_peer_down_too(rig):
    rig.cards[0].mig_mode = True
    for card in rig.cards[:2]:
        card.reads(nvlinks_up=0)

    assert await link_warnings(rig) == []
