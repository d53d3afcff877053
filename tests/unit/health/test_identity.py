"""A GPU whose name, address or ID cannot be read keeps its pool and stays listed."""

from dataclasses import replace

import pytest

from gpunode.config.profile import build_profile
from gpunode.config.settings import Config, HealthConfig
from gpunode.health import updates
from gpunode.health.ledger import Ledger
from gpunode.health.rules import HealthContext, Rules
from gpunode.health.snapshot import build_snapshot
from helpers.hosts import amd_inventory, indexes_by_resource, install_host, plan_with
from helpers.rig import LOST, Card, Rig

CONTEXT = HealthContext(Rules(()), HealthConfig(), {}, 0, 0)


def healthy_devices(rig):
    """Returns the indexes of the Healthy devices, by resource."""
    resources = rig.snapshot.resources.values()
    return indexes_by_resource(
        device for resource in resources for device in resource.devices if not device.fault
    )


def hide_name(card, is_hidden):
    card.name = None if is_hidden else "Tesla T4"


def hide_address(card, is_hidden):
    card.reports_address = not is_hidden


SELECTORS = pytest.mark.parametrize(
    ("hide", "selector"),
    [(hide_name, {"products": ["*T4"]}), (hide_address, {"gpus": ["02:00.0"]})],
)
OUTCOMES = pytest.mark.parametrize(
    ("pool", "expected"),
    [({"exclude": True}, {"gpu": "0 2 3"}), ({"resource": "t4"}, {"gpu": "0 2 3", "t4": "1"})],
)


@pytest.fixture
async def unstarted(root):
    rig = Rig(root)
    yield rig
    await rig.kill()


@SELECTORS
@OUTCOMES
async def test_a_known_gpu_keeps_its_pool(unstarted, hide, selector, pool, expected):
    rig = unstarted
    rig.configs.set(Config(base_profile=build_profile({"pools": [selector | pool]})))
    hide(rig.cards[1], False)
    await rig.start()
    hide(rig.cards[1], True)
    await rig.restart()

    assert (healthy_devices(rig), rig.problems) == (expected, [])


@SELECTORS
@OUTCOMES
async def test_a_new_gpu_waits_until_its_pool_is_certain(unstarted, hide, selector, pool, expected):
    rig = unstarted
    rig.configs.set(Config(base_profile=build_profile({"pools": [selector | pool]})))
    hide(rig.cards[1], True)
    await rig.start()
    assert (healthy_devices(rig), rig.problems) == ({"gpu": "0 2 3"}, ["pool.undecided"])

    hide(rig.cards[1], False)
    await rig.poll()
    assert (healthy_devices(rig), rig.problems) == (expected, [])


@pytest.mark.parametrize(
    "pools",
    [
        [],
        [{"gpus": ["1"]}, {"products": ["*T4"], "exclude": True}],
        [{"gpus": ["0"], "products": ["*T4"], "exclude": True}],
        [{"products": ["*"]}],
    ],
)
async def test_an_unreadable_name_is_not_waited_for_if_it_cannot_change_the_pool(unstarted, pools):
    unstarted.configs.set(Config(base_profile=build_profile({"pools": pools})))
    unstarted.cards[1].name = None
    await unstarted.start()

    assert healthy_devices(unstarted) == {"gpu": "0 1 2 3"}


async def test_a_partition_keeps_its_mig_profile_when_gpu_memory_cannot_be_read(unstarted):
    rig, card = unstarted, unstarted.cards[0]
    pools = [{"slices": ["7g.40gb"], "resource": "big"}]
    rig.configs.set(Config(base_profile=build_profile({"mig_strategy": "mixed", "pools": pools})))
    card.set_mig_layout({0: 7})
    card.mig_devices = (replace(card.mig_devices[0], memory_mib=40192),)
    card.reads(memory_total_bytes=None)
    await rig.start()
    assert "pool.undecided" in rig.problems

    card.reads(memory_total_bytes=40 << 30)
    await rig.poll()
    card.reads(memory_total_bytes=None)
    await rig.restart()
    assert [device.index for device in rig.snapshot.resources["nvidia.com/big"].devices] == ["0:0"]
    assert rig.problems == []


@pytest.mark.parametrize("profile", ["mi300x", "mi300x-cpx"])
@pytest.mark.parametrize("file", ["product_name", "current_compute_partition"])
def test_an_amd_gpu_keeps_its_name_and_mode_when_a_file_cannot_be_read(root, profile, file):
    host, first = install_host(root, profile)
    device = f"/sys/bus/pci/devices/{first.gpus[1].pci_address}"
    host.root.path(f"{device}/product_name").write_text("Board 102-G30211")
    first = amd_inventory(host.root)
    host.root.path(f"{device}/{file}").write_text("")
    second = amd_inventory(host.root)
    settings = {"amd": {"naming": "mixed"}, "pools": [{"products": ["Board*"], "replicas": 2}]}

    ledger = updates.apply_poll(second, updates.apply_poll(first, Ledger(), CONTEXT), CONTEXT)
    [evaluated] = build_snapshot(ledger, [second], (), CONTEXT).inventories

    assert indexes_by_resource(plan_with(second, **settings)[0]) != indexes_by_resource(
        plan_with(first, **settings)[0]
    )
    assert indexes_by_resource(plan_with(evaluated, **settings)[0]) == indexes_by_resource(
        plan_with(first, **settings)[0]
    )


async def test_cards_with_one_uuid_are_both_listed_and_both_withdrawn(unstarted):
    rig = unstarted
    rig.cards[3].uuid = rig.cards[1].uuid
    await rig.start()
    await rig.restart()

    assert rig.withdrawn == {1: "gpu.duplicate_id", 3: "gpu.duplicate_id"}
    assert rig.snapshot.resources["nvidia.com/gpu"].total == 4
    [problem] = rig.statuses.value.problems
    assert "GPU 1 at 0000:02:00.0, GPU 3 at 0000:04:00.0" in problem.seen

    rig.cards[3] = Card(3)
    await rig.reboot()
    assert (healthy_devices(rig), rig.problems) == ({"gpu": "0 1 2 3"}, [])


async def test_a_known_gpu_that_reports_anothers_uuid_keeps_its_id_and_its_faults(rig):
    card, ids = rig.cards[0], [gpu.id for gpu in rig.snapshot.gpus]
    await rig.ask("quarantine", card)
    card.uuid = ids[2]
    await rig.poll()
    assert [gpu.id for gpu in rig.snapshot.gpus] == ids
    assert rig.withdrawn == {0: "gpu.quarantined", 2: "gpu.duplicate_id"}

    card.uuid = ids[0]
    await rig.poll(6)
    assert rig.withdrawn == {0: "gpu.quarantined"}


async def test_the_partitions_of_cards_with_one_uuid_have_distinct_ids(unstarted):
    rig = unstarted
    rig.cards[1].uuid = rig.cards[0].uuid
    for card in rig.cards[:2]:
        card.set_mig_layout({1: 3, 2: 3})
    await rig.start()

    assert (
        len({partition.id for gpu in rig.snapshot.gpus for partition in gpu.topology.slices}) == 4
    )


async def test_one_card_that_is_listed_twice_is_one_gpu(rig):
    rig.cards.insert(0, replace(rig.cards[3], failure=LOST))
    await rig.poll()

    assert (len(rig.snapshot.gpus), rig.problems) == (4, [])
