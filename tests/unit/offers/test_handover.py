"""A change to a GPU waits for the pods that hold it."""

from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpunode.model import Holding
from gpunode.plugin.api import deviceplugin_pb2 as api
from gpunode.pools.handover import hand_over
from helpers.hosts import fit, planned, profile, with_gpu

SHARED = {"pools": [{"replicas": 2}]}
CONFIGS = [
    {},
    SHARED,
    {"pools": [{"replicas": 3}]},
    {"pools": [{"replicas": 2, "sharing": "mps"}]},
    {"pools": [{"gpus": ["2"], "resource": "other"}]},
    {"pools": [{"gpus": ["0", "2"], "exclude": True}]},
    {"mig_strategy": "mixed"},
    {"mig_strategy": "mixed", "pools": [{"slices": ["3g.*"], "replicas": 2}]},
]


@pytest.fixture(scope="module")
def inventory(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("host"), "a100-mig")[1]


class Node:
    def __init__(self, inventory):
        self.inventory, self.served, self.holdings = inventory, {}, []

    def configure(self, values):
        self.wanted, _ = planned(self.inventory, **values)
        return self.settle()

    def settle(self):
        self.handover = hand_over(self.wanted, self.served, lambda: self.holdings)
        self.served = self.handover.served
        return self

    @property
    def listed(self):
        return {(u.terms.resource, each): u for u in self.handover.offered for each in u.device_ids}

    def admit(self, index, reply=b""):
        key = next(key for key, unit in self.listed.items() if unit.index == index)
        self.holdings.append(Holding(*key, "team/job", reply))
        return key

    def counts(self):
        return Counter((resource[11:], unit.index) for (resource, _), unit in self.listed.items())


def test_only_the_held_gpu_waits_and_only_its_held_id_stays_listed(inventory):
    node = Node(inventory).configure(SHARED)
    held = node.admit("1")

    node.configure({"pools": [{"resource": "new", "replicas": 3}]})

    assert node.counts() == {("new", "0"): 3, ("gpu", "1"): 1, ("new", "2"): 3}
    assert node.listed[held].fault is None
    assert "GPU 1 waits for team/job" in node.handover.problems[0].seen
    node.holdings = [replace(each, is_admitted=True) for each in node.holdings]
    assert node.settle().listed[held].fault.id == "pool.waiting"
    node.holdings.clear()
    assert node.settle().counts() == {("new", index): 3 for index in "012"}
    assert (node.handover.is_done, node.handover.problems) == (True, [])


def test_taking_the_change_back_ends_the_wait(inventory):
    node = Node(inventory).configure(SHARED)
    node.admit("1")
    node.configure({})
    assert node.configure(SHARED).counts()["gpu", "1"] == 2


def test_kubelet_is_not_asked_at_rest(inventory):
    node = Node(inventory).configure(SHARED)
    assert hand_over(node.wanted, node.served, pytest.fail).offered == node.handover.offered


def test_a_change_waits_while_kubelet_cannot_say(inventory):
    node = Node(inventory).configure({})
    node.holdings = None
    node.configure({"pools": [{"gpus": ["2"], "resource": "other"}]})
    assert node.counts().keys() == {("gpu", "0"), ("gpu", "1")}
    assert node.handover.problems[0].id == "pool.waiting"


def test_a_gpu_that_another_plugin_has_booked_is_left_to_it(inventory):
    node = Node(inventory)
    node.holdings.append(Holding("other.org/gpu", inventory.gpus[2].id, "team/job"))
    assert node.configure({}).counts().keys() == {("gpu", "0"), ("gpu", "1")}


def test_new_slices_wait_for_a_pod_on_one_that_was_destroyed(root):
    before = profile("a100-halves")
    node = Node(fit(root, before)[1]).configure({"mig_strategy": "single"})
    node.admit("0:0")
    first, second = before.gpus[0].structure.mig_devices
    after = with_gpu(before, 0, structure={"mig_devices": (replace(first, uuid="MIG-new"), second)})
    node.inventory = fit(root, after)[1]

    node.configure({"mig_strategy": "single"})

    healthy = {unit.id: not unit.fault for unit in node.handover.offered}
    assert (healthy[first.uuid], healthy[second.uuid], "MIG-new" in healthy) == (False, True, False)


@pytest.mark.parametrize(
    ("path", "count"), [("/run/nvidia/mps/shm", 1), ("/run/gpunode-pods/mps/{}", 2)]
)
def test_mps_is_not_put_under_the_pods_of_an_earlier_plugin(inventory, path, count):
    node, uuid = Node(inventory), inventory.gpus[2].id
    node.holdings.append(Holding("nvidia.com/gpu", f"{uuid}::0", "pod", path.format(uuid).encode()))
    assert (
        node.configure({"pools": [{"replicas": 2, "sharing": "mps"}]}).counts()["gpu", "2"] == count
    )


@pytest.mark.parametrize(
    ("reply", "is_misled"),
    [
        (lambda uuid: {"envs": {"V": uuid}, "devices": [{"host_path": "/dev/nvidia1"}]}, True),
        (lambda uuid: {"envs": {"V": "1"}}, True),
        (lambda uuid: {"envs": {"V": "1"}, "mounts": [{"host_path": f"/a/mps/{uuid}"}]}, True),
        (lambda uuid: {"envs": {"V": uuid}, "devices": [{"host_path": "/dev/nvidia10"}]}, False),
        (lambda uuid: {"devices": [{"host_path": f"/dev/gpunode/nvidia/{uuid}"}]}, False),
    ],
)
def test_a_pod_whose_reply_would_lead_to_another_gpu_is_not_admitted_again(root, reply, is_misled):
    before = profile("mixed")
    node = Node(fit(root, before)[1]).configure({})
    message = api.ContainerAllocateResponse(**reply(before.gpus[1].identity.uuid))
    held = node.admit("1", message.SerializeToString())
    after = with_gpu(with_gpu(before, 1, identity={"minor": 0}), 2, identity={"minor": 1})
    node.inventory = fit(root, replace(after, gpus=after.gpus[1:]))[1]

    assert bool(node.configure({}).listed[held].fault) is is_misled


def assert_compatible(key, unit, other_key, other, has_forgotten):
    if unit.id == other.id:
        assert (key[0], "::" in key[1]) == (other_key[0], "::" in other_key[1])
        assert has_forgotten or unit.terms == other.terms
    elif unit.gpu_id == other.gpu_id:
        assert (unit.is_whole, other.is_whole) == (False, False)


STEPS = st.tuples(
    st.sampled_from(["configure", "admit", "admit", "end", "forget"]), st.integers(0, 50)
)


@settings(max_examples=300)
@given(steps=st.lists(STEPS, max_size=25))
def test_no_gpu_is_ever_booked_twice_and_no_pod_loses_its_id(inventory, steps):
    node, booked, has_forgotten = Node(inventory).configure({}), {}, False
    for step, number in steps:
        free = [(key, u) for key, u in node.listed.items() if key not in booked and not u.held]
        if step == "configure":
            node.configure(CONFIGS[number % len(CONFIGS)])
        elif step == "admit" and free:
            key, booked[key] = free[number % len(free)]
            node.holdings.append(Holding(*key, "pod"))
        elif step == "end" and booked:
            ended = node.holdings.pop(number % len(booked))
            del booked[ended.resource, ended.device_id]
        elif step == "forget":
            node.served, has_forgotten = {}, True
        node.settle()

        assert booked.keys() <= node.listed.keys()
        for held, listed in product(booked.items(), node.listed.items()):
            assert_compatible(*held, *listed, has_forgotten)
        if not booked:
            assert node.handover.offered == [unit for unit in node.wanted if unit.terms]
