"""A change to a device waits for the pods to which it is allocated."""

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
from helpers.hosts import install_host, plan_with, profile, with_gpu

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
    return install_host(tmp_path_factory.mktemp("host"), "a100-mig")[1]


class Node:
    """Calls plan_transition as the builder does, and lets a test play kubelet's part."""

    def __init__(self, inventory):
        self.inventory, self.previous, self.allocations = inventory, {}, []
        self.certainty = Certainty.COMPLETE

    def configure(self, values):
        self.wanted, _ = plan_with(self.inventory, **values)
        return self.settle()

    def settle(self):
        view = AllocationView(tuple(self.allocations), self.certainty)
        self.transition = plan_transition(self.wanted, self.previous, view)
        self.previous = self.transition.remembered
        return self

    @property
    def listed(self):
        return {
            (device.config.resource, device_id): device
            for device in self.transition.advertised
            for device_id in device.device_ids
        }

    def admit(self, index, response=None):
        key = next(key for key, device in self.listed.items() if device.index == index)
        self.allocations.append(
            Allocation(
                key[0], key[1:], "team/job", response=response, state=AllocationState.UNCONFIRMED
            )
        )
        return key

    def healthy(self):
        return Counter(
            (name[11:], device.index)
            for (name, _), device in self.listed.items()
            if not device.fault
        )

    def counts(self):
        return Counter(
            (resource[11:], device.index) for (resource, _), device in self.listed.items()
        )


def test_only_the_allocated_gpu_waits_and_only_its_allocated_id_stays_listed(inventory):
    node = Node(inventory).configure(SHARED)
    allocated = node.admit("1")

    node.configure({"pools": [{"resource": "new", "replicas": 3}]})

    assert node.counts() == {("new", "0"): 3, ("gpu", "1"): 1, ("new", "2"): 3}
    assert node.listed[allocated].fault is None
    assert "GPU 1 waits for team/job" in node.transition.problems[0].seen
    node.allocations = [
        replace(allocation, state=AllocationState.ADMITTED) for allocation in node.allocations
    ]
    assert node.settle().listed[allocated].fault.id == "pool.waiting"
    node.allocations.clear()
    assert node.settle().counts() == {("new", index): 3 for index in "012"}
    assert (node.transition.is_done, node.transition.problems) == (True, [])


def test_undoing_the_change_ends_the_wait(inventory):
    node = Node(inventory).configure(SHARED)
    node.admit("1")
    node.configure({})
    assert node.configure(SHARED).counts()["gpu", "1"] == 2


def test_a_change_waits_while_the_allocations_are_outdated(inventory):
    node = Node(inventory).configure({})
    node.certainty = Certainty.OUTDATED
    node.configure({"pools": [{"gpus": ["2"], "resource": "other"}]})
    assert node.healthy().keys() == {("gpu", "0"), ("gpu", "1")}
    assert node.transition.problems[0].id == "pool.waiting"


def test_nothing_is_healthy_while_the_allocations_are_unknown(inventory):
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
def test_a_gpu_that_another_plugin_has_allocated_takes_no_pod(inventory, allocation, remembers):
    node = Node(inventory).configure({})
    node.previous = node.previous if remembers else {}
    node.allocations.append(allocation(inventory.gpus))

    assert node.settle().healthy().keys() == {("gpu", "0"), ("gpu", "1")}
    assert [problem.id for problem in node.transition.problems] == ["pool.waiting"]
    assert all(name.startswith("nvidia.com/") for name, _ in node.listed)
    assert any(device.index == "2" for device in node.listed.values())


def test_an_allocation_of_another_kind_of_device_blocks_no_gpu(inventory):
    node, response = (
        Node(inventory),
        ContainerEdits(devices={"/a": inventory.gpus[2].device_nodes[0]}),
    )
    node.allocations.append(Allocation("example.com/video", ("0",), response=response))
    assert len(node.configure({}).healthy()) == 3


def test_no_daemon_is_started_under_a_pod_that_has_the_whole_gpu(inventory):
    node = Node(inventory).configure(MPS)
    node.allocations.append(Allocation("nvidia.com/gpu", (inventory.gpus[2].id,)))
    assert [
        device.config.sharing
        for device in node.settle().transition.advertised
        if device.index == "2"
    ] == ["none"]


def test_new_partitions_wait_for_a_pod_on_one_that_was_destroyed(root):
    before = profile("a100-halves")
    node = Node(install_host(root, before)[1]).configure({"mig_strategy": "single"})
    node.admit("0:0")
    first, second = before.gpus[0].structure.mig_devices
    after = with_gpu(before, 0, structure={"mig_devices": (replace(first, uuid="MIG-new"), second)})
    node.inventory = install_host(root, after)[1]

    node.configure({"mig_strategy": "single"})

    healthy = {device.id: not device.fault for device in node.transition.advertised}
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
    node.previous = node.previous if remembers else {}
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
    ("response", "is_misled"),
    [
        (lambda uuid: ContainerEdits({"V": uuid}, devices={"/a": "/dev/nvidia1"}), True),
        (lambda uuid: ContainerEdits({"V": "1"}), True),
        (lambda uuid: ContainerEdits({"V": "1"}, (Mount(f"/{uuid}", f"/a/mps/{uuid}"),)), True),
        (lambda uuid: ContainerEdits({"V": uuid}, devices={"/a": "/dev/nvidia10"}), False),
        (lambda uuid: ContainerEdits(devices={"/a": f"/dev/gpunode/nvidia/{uuid}"}), False),
    ],
)
def test_a_pod_whose_response_would_lead_to_another_gpu_is_not_admitted_again(
    root, response, is_misled
):
    before = profile("mixed")
    node = Node(install_host(root, before)[1]).configure({})
    allocated = node.admit("1", response(before.gpus[1].identity.uuid))
    after = with_gpu(with_gpu(before, 1, identity={"minor": 0}), 2, identity={"minor": 1})
    node.inventory = install_host(root, replace(after, gpus=after.gpus[1:]))[1]

    assert bool(node.configure({}).listed[allocated].fault) is is_misled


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
def test_no_gpu_is_ever_allocated_twice_and_no_pod_loses_its_id(inventory, steps):
    node, allocated, has_forgotten = Node(inventory).configure({}), {}, False
    for step, number in steps:
        free = [
            (key, device)
            for key, device in node.listed.items()
            if key not in allocated and not device.leaving_ids
        ]
        if step == "configure":
            node.configure(CONFIGS[number % len(CONFIGS)])
        elif step == "admit" and free:
            key, allocated[key] = free[number % len(free)]
            node.allocations.append(Allocation(key[0], key[1:], "pod", is_checkpointed=True))
        elif step == "end" and allocated:
            ended = node.allocations.pop(number % len(allocated))
            del allocated[ended.resource, ended.device_ids[0]]
        elif step == "forget":
            node.previous, has_forgotten = {}, True
        node.settle()

        assert allocated.keys() <= node.listed.keys()
        for in_use, listed in product(allocated.items(), node.listed.items()):
            assert_compatible(*in_use, *listed, has_forgotten)
        if not allocated:
            assert node.transition.advertised == [device for device in node.wanted if device.config]


@pytest.mark.parametrize("running", ["the whole GPU", "another form of the partition"])
def test_an_id_is_not_kept_healthy_beside_a_pod_that_has_the_gpu_otherwise(inventory, running):
    """The checkpoint may still have a pod that has ended, whose ID would go to a new one."""
    node, gpu = Node(inventory).configure({"mig_strategy": "mixed"}), inventory.gpus[0]
    ended = node.admit("0:0")
    device_id = gpu.id if running == "the whole GPU" else f"{ended[1]}::1"
    node.allocations.append(Allocation("nvidia.com/gpu", (device_id,)))

    assert node.configure({}).listed[ended].fault.id == "pool.waiting"
