"""A change to a GPU waits for the pods that hold it."""

from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpunode.model import (
    Allocation,
    AllocationState,
    AllocationView,
    Certainty,
    ContainerEdits,
    Mount,
)
from gpunode.resources.transitions import plan_transition
from helpers.hosts import fit, planned, profile, with_gpu

SHARED = {"pools": [{"replicas": 2}]}
MPS = {"pools": [{"replicas": 2, "sharing": "mps"}]}
CONFIGS = [
    {},
    SHARED,
    {"pools": [{"replicas": 3}]},
    MPS,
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
        self.inventory, self.served, self.allocations = inventory, {}, []
        self.certainty = Certainty.COMPLETE

    def configure(self, values):
        self.wanted, _ = planned(self.inventory, **values)
        return self.settle()

    def settle(self):
        view = AllocationView(tuple(self.allocations), self.certainty)
        self.handover = plan_transition(self.wanted, self.served, view)
        self.served = self.handover.served
        return self

    @property
    def listed(self):
        return {
            (u.config.resource, each): u for u in self.handover.offered for each in u.device_ids
        }

    def admit(self, index, reply=None):
        key = next(key for key, device in self.listed.items() if device.index == index)
        self.allocations.append(
            Allocation(
                key[0], key[1:], "team/job", response=reply, state=AllocationState.UNCONFIRMED
            )
        )
        return key

    def healthy(self):
        return Counter((name[11:], u.index) for (name, _), u in self.listed.items() if not u.fault)

    def counts(self):
        return Counter(
            (resource[11:], device.index) for (resource, _), device in self.listed.items()
        )


def test_only_the_held_gpu_waits_and_only_its_held_id_stays_listed(inventory):
    node = Node(inventory).configure(SHARED)
    held = node.admit("1")

    node.configure({"pools": [{"resource": "new", "replicas": 3}]})

    assert node.counts() == {("new", "0"): 3, ("gpu", "1"): 1, ("new", "2"): 3}
    assert node.listed[held].fault is None
    assert "GPU 1 waits for team/job" in node.handover.problems[0].seen
    node.allocations = [replace(each, state=AllocationState.ADMITTED) for each in node.allocations]
    assert node.settle().listed[held].fault.id == "pool.waiting"
    node.allocations.clear()
    assert node.settle().counts() == {("new", index): 3 for index in "012"}
    assert (node.handover.is_done, node.handover.problems) == (True, [])


def test_taking_the_change_back_ends_the_wait(inventory):
    node = Node(inventory).configure(SHARED)
    node.admit("1")
    node.configure({})
    assert node.configure(SHARED).counts()["gpu", "1"] == 2


def test_a_change_waits_while_kubelet_cannot_say(inventory):
    node = Node(inventory).configure({})
    node.certainty = Certainty.OUTDATED
    node.configure({"pools": [{"gpus": ["2"], "resource": "other"}]})
    assert node.healthy().keys() == {("gpu", "0"), ("gpu", "1")}
    assert node.handover.problems[0].id == "pool.waiting"


def test_nothing_is_healthy_while_unknown_pods_may_hold_anything(inventory):
    node = Node(inventory).configure({})
    node.certainty = Certainty.UNKNOWN
    assert (node.settle().healthy(), len(node.listed)) == ({}, 3)

    node.admit("1")
    assert node.configure(SHARED).healthy() == {}


@pytest.mark.parametrize(
    "allocation",
    [
        lambda gpus: Allocation("other.org/gpu", (gpus[2].id,)),
        lambda gpus: Allocation("nvidia.com/gpu", (f"{gpus[2].id}::1",)),
        lambda gpus: Allocation("nvidia.com/gpu.shared", (f"{gpus[2].id}::0",)),
        lambda gpus: Allocation("volcano.sh/vgpu-number", (f"{gpus[2].id}-7",)),
        lambda gpus: Allocation(
            "nvidia.com/gpu", (f"{gpus[0].id}-3",), response=ContainerEdits({"VISIBLE": gpus[2].id})
        ),
        lambda gpus: Allocation(
            "nvidia.com/gpu",
            ("nvidia2",),
            response=ContainerEdits(devices={"/a": gpus[2].device_nodes[0]}),
        ),
    ],
    ids=["resource", "replica", "renamed", "suffix", "named in the response", "by its node"],
)
@pytest.mark.parametrize("remembers", [True, False])
def test_a_gpu_that_another_plugins_pod_holds_takes_no_pod(inventory, allocation, remembers):
    node = Node(inventory).configure({})
    node.served = node.served if remembers else {}
    node.allocations.append(allocation(inventory.gpus))

    assert node.settle().healthy().keys() == {("gpu", "0"), ("gpu", "1")}
    assert [problem.id for problem in node.handover.problems] == ["pool.waiting"]
    assert all(name.startswith("nvidia.com/") for name, _ in node.listed)
    assert any(unit.index == "2" for unit in node.listed.values())


def test_a_device_of_another_kind_holds_no_gpu(inventory):
    node, response = (
        Node(inventory),
        ContainerEdits(devices={"/a": inventory.gpus[2].device_nodes[0]}),
    )
    node.allocations.append(Allocation("example.com/video", ("0",), response=response))
    assert len(node.configure({}).healthy()) == 3


def test_no_daemon_is_started_under_a_pod_that_has_the_whole_gpu(inventory):
    node = Node(inventory).configure(MPS)
    node.allocations.append(Allocation("nvidia.com/gpu", (inventory.gpus[2].id,)))
    assert [u.config.sharing for u in node.settle().handover.offered if u.index == "2"] == ["none"]


def test_new_slices_wait_for_a_pod_on_one_that_was_destroyed(root):
    before = profile("a100-halves")
    node = Node(fit(root, before)[1]).configure({"mig_strategy": "single"})
    node.admit("0:0")
    first, second = before.gpus[0].structure.mig_devices
    after = with_gpu(before, 0, structure={"mig_devices": (replace(first, uuid="MIG-new"), second)})
    node.inventory = fit(root, after)[1]

    node.configure({"mig_strategy": "single"})

    healthy = {device.id: not device.fault for device in node.handover.offered}
    assert (healthy[first.uuid], healthy[second.uuid], "MIG-new" in healthy) == (False, True, False)


@pytest.mark.parametrize(
    ("config", "path", "replicas", "count"),
    [
        (MPS, "/run/gpunode-pods/mps/{}", "2", 2),
        (MPS, "/run/gpunode-pods/mps/{}", "", 2),
        (MPS, "/run/gpunode-pods/mps/{}", "1", 0),
        (MPS, "/run/nvidia/mps/shm", "", 0),
        (MPS, "/usr/bin/nvidia-smi", "", 0),
        (SHARED, "/usr/bin/nvidia-cuda-mps-control", "", 2),
        (SHARED, "/run/nvidia/mps/shm", "", 0),
        (SHARED, "/run/gpunode-pods/mps/{}", "2", 0),
    ],
)
@pytest.mark.parametrize("remembers", [True, False])
def test_the_response_tells_how_a_pod_shares(inventory, config, path, replicas, count, remembers):
    node, uuid = Node(inventory).configure(config), inventory.gpus[2].id
    node.served = node.served if remembers else {}
    mounts, annotations = (Mount("/a", path.format(uuid)),), {"gpunode/mps-replicas": replicas}
    response = ContainerEdits(mounts=mounts, annotations=annotations)
    node.allocations.append(Allocation("nvidia.com/gpu", (f"{uuid}::0",), response=response))

    assert node.settle().healthy()["gpu", "2"] == count


def test_a_client_keeps_its_daemon_when_our_file_is_lost(inventory):
    node, uuid = Node(inventory), inventory.gpus[2].id
    mounts = (Mount("/a", f"/run/gpunode-pods/mps/{uuid}/pipe"),)
    response = ContainerEdits(mounts=mounts, annotations={"gpunode/mps-replicas": "4"})
    node.allocations.append(Allocation("nvidia.com/gpu", (f"{uuid}::1",), response=response))

    config = node.configure(SHARED).listed["nvidia.com/gpu", f"{uuid}::1"].config

    assert (config.sharing, config.replicas) == ("mps", 4)


@pytest.mark.parametrize(
    ("reply", "is_misled"),
    [
        (lambda uuid: ContainerEdits({"V": uuid}, devices={"/a": "/dev/nvidia1"}), True),
        (lambda uuid: ContainerEdits({"V": "1"}), True),
        (lambda uuid: ContainerEdits({"V": "1"}, (Mount(f"/{uuid}", f"/a/mps/{uuid}"),)), True),
        (lambda uuid: ContainerEdits({"V": uuid}, devices={"/a": "/dev/nvidia10"}), False),
        (lambda uuid: ContainerEdits(devices={"/a": f"/dev/gpunode/nvidia/{uuid}"}), False),
    ],
)
def test_a_pod_whose_reply_would_lead_to_another_gpu_is_not_admitted_again(root, reply, is_misled):
    before = profile("mixed")
    node = Node(fit(root, before)[1]).configure({})
    held = node.admit("1", reply(before.gpus[1].identity.uuid))
    after = with_gpu(with_gpu(before, 1, identity={"minor": 0}), 2, identity={"minor": 1})
    node.inventory = fit(root, replace(after, gpus=after.gpus[1:]))[1]

    assert bool(node.configure({}).listed[held].fault) is is_misled


def assert_compatible(key, device, other_key, other, has_forgotten):
    if device.id == other.id:
        assert (key[0], "::" in key[1]) == (other_key[0], "::" in other_key[1])
        assert has_forgotten or device.config == other.config
    elif device.gpu_id == other.gpu_id:
        assert (device.is_whole_gpu, other.is_whole_gpu) == (False, False)


STEPS = st.tuples(
    st.sampled_from(["configure", "admit", "admit", "end", "forget"]), st.integers(0, 50)
)


@settings(max_examples=300)
@given(steps=st.lists(STEPS, max_size=25))
def test_no_gpu_is_ever_booked_twice_and_no_pod_loses_its_id(inventory, steps):
    node, booked, has_forgotten = Node(inventory).configure({}), {}, False
    for step, number in steps:
        free = [
            (key, u) for key, u in node.listed.items() if key not in booked and not u.draining_ids
        ]
        if step == "configure":
            node.configure(CONFIGS[number % len(CONFIGS)])
        elif step == "admit" and free:
            key, booked[key] = free[number % len(free)]
            node.allocations.append(Allocation(key[0], key[1:], "pod", is_checkpointed=True))
        elif step == "end" and booked:
            ended = node.allocations.pop(number % len(booked))
            del booked[ended.resource, ended.device_ids[0]]
        elif step == "forget":
            node.served, has_forgotten = {}, True
        node.settle()

        assert booked.keys() <= node.listed.keys()
        for held, listed in product(booked.items(), node.listed.items()):
            assert_compatible(*held, *listed, has_forgotten)
        if not booked:
            assert node.handover.offered == [unit for unit in node.wanted if unit.config]


@pytest.mark.parametrize("running", ["the whole GPU", "another form of the slice"])
def test_an_id_is_not_kept_healthy_beside_a_pod_that_has_the_gpu_otherwise(inventory, running):
    """The checkpoint may still have a pod that has ended, whose ID would go to a new one."""
    node, gpu = Node(inventory).configure({"mig_strategy": "mixed"}), inventory.gpus[0]
    ended = node.admit("0:0")
    device_id = gpu.id if running == "the whole GPU" else f"{ended[1]}::1"
    node.allocations.append(Allocation("nvidia.com/gpu", (device_id,)))

    assert node.configure({}).listed[ended].fault.id == "pool.waiting"
