"""The labels under a resource's name describe the devices that the resource advertises."""

import pytest

from gpunode.sim.faults import Faults, FileChange
from gpunode.util.root import Root
from gpunode.vendors.interface import LabelContext
from gpunode.vendors.registry import real_vendors
from helpers.hosts import amd_inventory, install_host, plan_with, profile, with_gpu

H100, A100 = "NVIDIA-H100-80GB-HBM3", "NVIDIA-A100-SXM4-40GB"
SHARED = {"resource": "gpu.shared", "replicas": 4}


def labels_of(inventory, **values):
    """Returns the labels for an inventory under this config, without their nvidia.com/ prefix."""
    [vendor] = (vendor for vendor in real_vendors(Root()) if vendor.name == inventory.vendor)
    context = LabelContext(plan_with(inventory, **values)[0], values.get("mig_strategy", "none"))
    return {
        name.removeprefix("nvidia.com/"): value
        for name, value in vendor.labeller.labels(inventory, context).items()
    }


def summary(labels, name="gpu"):
    keys = ("product", "count", "replicas", "sharing-strategy")
    return " ".join(labels[f"{name}.{key}"] for key in keys)


@pytest.mark.parametrize(
    ("pools", "expected"),
    [
        ([{"gpus": ["0"], **SHARED}], f"{H100} 7 1 none"),
        ([{"count": 7, **SHARED}], f"{H100} 1 1 none"),
        ([{"gpus": ["0"], **SHARED}, {"replicas": 2}], f"{H100}-SHARED 7 2 time-slicing"),
        ([{"gpus": ["7"], "replicas": 3}], f"{H100}-SHARED 8 3 time-slicing"),
        ([{"count": 1, "replicas": 2}, {"replicas": 5}], f"{H100}-SHARED 8 5 time-slicing"),
        ([{"gpus": ["0", "1"], "exclude": True}], f"{H100} 6 1 none"),
        ([{"gpus": ["0"], "resource": "example.com/gpu"}], f"{H100} 7 1 none"),
        ([{"exclude": True}], f"{H100} 0 0 none"),
        # With nothing left under the name, the labels follow the largest renamed pool.
        ([SHARED], f"{H100} 8 4 time-slicing"),
        ([{"count": 1, **SHARED}, {"resource": "whole"}], f"{H100} 7 1 none"),
    ],
)
def test_count_and_sharing_are_those_of_the_resource(root, pools, expected):
    assert summary(labels_of(install_host(root, "h100x8")[1], pools=pools)) == expected


def test_mps_in_a_renamed_pool_sets_mps_capable_but_not_the_gpu_labels(root):
    found = labels_of(
        install_host(root, "h100x8")[1], pools=[{"count": 1, "sharing": "mps", **SHARED}]
    )

    assert (summary(found), found["mps.capable"]) == (f"{H100} 7 1 none", "true")


@pytest.fixture
def two_models(root):
    """Five small graphics cards in a clique of their own, and three H100s."""
    host = profile("h100x8")
    for position in range(8):
        host = with_gpu(host, position, structure={"clique": "big.0"})
    for position in range(5):
        host = with_gpu(
            host,
            position,
            identity={"name": "Small"},
            pci={"class_code": 0x030000},
            telemetry={"memory_total_bytes": 4096 << 20},
            structure={"compute_capability": "7.5", "clique": "small.0"},
        )
    return install_host(root, host)[1]


@pytest.mark.parametrize("pool", [{"exclude": True}, {"resource": "small"}, SHARED])
def test_a_model_that_a_pool_excludes_or_renames_is_not_described(two_models, pool):
    found = labels_of(two_models, pools=[{"products": ["Small"], **pool}])

    keys = ("memory", "family", "compute.major", "mode", "clique")
    assert summary(found) == f"{H100} 3 1 none"
    assert [found[f"gpu.{key}"] for key in keys] == ["81559", "hopper", "9", "compute", "big.0"]


def test_a_resource_is_labelled_shared_even_if_only_its_rarer_model_is(two_models):
    found = labels_of(two_models, pools=[{"products": ["*H100*"], "replicas": 2}])

    assert summary(found) == "Small-SHARED 5 2 time-slicing"


@pytest.mark.parametrize(
    ("host", "strategy", "pools", "name", "expected"),
    [
        ("a100-halves", "mixed", [], "gpu", f"{A100} 0 0 none"),
        ("a100-halves", "none", [{"replicas": 2}], "gpu", f"{A100}-SHARED 2 2 time-slicing"),
        ("a100-halves", "single", [{"count": 1, **SHARED}], "gpu", f"{A100}-MIG-3g.20gb 3 1 none"),
        (
            "a100-halves",
            "mixed",
            [{"resource": "gpu", "replicas": 2}],
            "gpu",
            f"{A100}-MIG-3g.20gb-SHARED 4 2 time-slicing",
        ),
        (
            "a100-halves",
            "mixed",
            [{"gpus": ["0:0"], "exclude": True}, {"count": 1, **SHARED}],
            "mig-3g.20gb",
            f"{A100}-MIG-3g.20gb 2 1 none",
        ),
        # Pools leave only one kind under the name, which makes `single` valid.
        (
            "a100-mig",
            "single",
            [{"slices": ["3g.*"]}, {"resource": "other"}],
            "gpu",
            f"{A100}-MIG-3g.20gb 3 1 none",
        ),
        ("a100-mig", "single", [{"slices": ["*"], "exclude": True}], "gpu", f"{A100} 1 1 none"),
    ],
)
def test_mig_labels_are_those_of_the_resource(root, host, strategy, pools, name, expected):
    found = labels_of(install_host(root, host)[1], mig_strategy=strategy, pools=pools)

    assert summary(found, name) == expected


def test_a_long_product_name_is_truncated_and_keeps_its_suffix(root):
    name = "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"
    host = with_gpu(profile("a100-halves"), 0, identity={"name": name})

    found = labels_of(install_host(root, host)[1], mig_strategy="single", pools=[{"replicas": 2}])

    assert found["gpu.product"] == "NVIDIA-RTX-PRO-6000-Blackwell-Max-Q-Workstat-MIG-3g.20gb-SHARED"


def test_a_profile_that_is_excluded_has_no_labels(root):
    pools = [{"slices": ["3g.*"], "exclude": True}]

    found = labels_of(install_host(root, "a100-mig")[1], mig_strategy="mixed", pools=pools)

    assert "mig-2g.10gb.count" in found
    assert [key for key in found if key.startswith("mig-3g")] == []


@pytest.mark.parametrize("pool", [{"exclude": True}, {"resource": "half"}])
def test_amds_labels_omit_what_a_pool_excludes_or_renames(root, pool):
    host, _ = install_host(root, "mi300x")
    files = {"partitions": "2", "current_compute_partition": "DPX"}
    host.inject(Faults(files=tuple(FileChange(name, text, 2) for name, text in files.items())))

    found = labels_of(amd_inventory(host.root), pools=[{"slices": ["dpx*"], **pool}])

    assert found["amd.com/gpu.compute-memory-partition"] == "spx_nps1"
    assert found["beta.amd.com/gpu.simd-count.1216"] == "7"


def test_amds_labels_count_all_partitions_if_the_default_resource_has_none(root):
    inventory = install_host(root, "mi300x-cpx")[1]
    pools = [{"gpus": ["0:0"], "exclude": True}]

    found = labels_of(inventory, amd={"naming": "mixed"}, pools=pools)

    assert found[f"beta.amd.com/gpu.cu-count.{found['amd.com/gpu.cu-count']}"] == "63"
    assert found["beta.amd.com/gpu.device-id.74a1"] == "8"
