"""NVIDIA's Node labels, compared with those of gpu-feature-discovery, and how they are patched."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.node.labels import OWNED_ANNOTATION, label_patch
from gpunode.util.labels import label_value
from gpunode.vendors.interface import LabelContext
from gpunode.vendors.nvidia import vgpu
from gpunode.vendors.nvidia.labels import labels
from gpunode.vendors.nvidia.nvml.report import MigDevice
from gpunode.vendors.nvidia.topology import profile_name
from helpers.hosts import install_host, plan_with, profile, with_gpu

CLIQUE = "00000000-0000-0000-0000-000000000001.0"


@pytest.fixture
def labelled(root):
    def labelled(host, machine=None, started_at=None, **values):
        simulated, inventory = install_host(root, host)
        addresses = [gpu.pci_address for gpu in inventory.gpus]
        inventory = replace(inventory, traits=vgpu.traits(simulated.root, addresses))
        strategy = values.get("mig_strategy", "none")
        context = LabelContext(plan_with(inventory, **values)[0], strategy, machine, started_at)
        found = labels(inventory, context).items()
        return {key[11:]: value for key, value in found if key.startswith("nvidia.com/")}

    return labelled


def identical_gpus(count, name, mib, **structure):
    host = profile("h100x8")
    for index in range(count):
        changes = {"identity": {"name": name}, "telemetry": {"memory_total_bytes": mib << 20}}
        host = with_gpu(host, index, pci={"class_code": 0x038000}, structure=structure, **changes)
    return replace(host, gpus=host.gpus[:count])


H100 = identical_gpus(8, "NVIDIA H100 80GB HBM3", 81920, clique=CLIQUE)


@pytest.mark.parametrize(
    ("sample", "host", "pools"),
    [
        ("gfd-t4", identical_gpus(4, "NVIDIA T4", 16384, compute_capability="7.5"), []),
        ("gfd-h100", H100, []),
        ("gfd-h100-timeslicing", H100, [{"replicas": 4}]),
    ],
)
def test_the_labels_match_those_recorded_from_gpu_feature_discovery(
    recorded, labelled, sample, host, pools
):
    ours = labelled(host, "Mock Machine 1", 1798175869.5, pools=pools)
    assert {f"nvidia.com/{key}": value for key, value in ours.items()} == recorded(sample)


A100 = "NVIDIA-A100-SXM4-40GB"


@pytest.mark.parametrize(
    ("host", "values", "expected"),
    [
        (
            "a100-mig",
            {"mig_strategy": "mixed", "pools": [{"slices": ["2g.*"], "replicas": 2}]},
            {
                "mig.strategy": "mixed",
                "gpu.count": "1",
                "gpu.replicas": "1",
                "mig-3g.20gb.count": "3",
                "mig-3g.20gb.product": f"{A100}-MIG-3g.20gb",
                "mig-3g.20gb.engines.copy": "3",
                "mig-2g.10gb.product": f"{A100}-MIG-2g.10gb-SHARED",
                "mig-2g.10gb.sharing-strategy": "time-slicing",
                "mig-1g.5gb.me.engines.jpeg": "1",
            },
        ),
        (
            "a100-halves",
            {"mig_strategy": "single"},
            {
                "gpu.count": "4",
                "gpu.product": f"{A100}-MIG-3g.20gb",
                "gpu.memory": "20096",
                "gpu.replicas": "1",
                "gpu.slices.gi": "3",
                "gpu.family": "ampere",
            },
        ),
        ("a100-halves", {}, {"gpu.count": "2", "gpu.replicas": "1", "mig.strategy": None}),
        (
            "a100-mig",
            {"mig_strategy": "single"},
            {"gpu.product": f"{A100}-MIG-INVALID", "gpu.count": "0", "gpu.sharing-strategy": ""},
        ),
        (
            "t4",
            {"pools": [{"resource": "gpu.shared", "replicas": 3, "sharing": "mps"}]},
            {"gpu.product": "Tesla-T4", "gpu.replicas": "3", "mps.capable": "true"},
        ),
        ("t4", {}, {"mig.capable": "false", "gpu.mode": "compute", "gpu.machine": "unknown"}),
        ("bridged", {}, {"gpu.mode": "graphics", "gpu.family": "ampere", "gpu.clique": None}),
        ("l40sx16", {}, {"gpu.family": "ada-lovelace", "gpu.count": "16"}),
        ("mixed", {}, {"gpu.family": "volta", "gpu.count": "2"}),
    ],
)
def test_labels_describe_mig_sharing_and_each_kind_of_host(labelled, host, values, expected):
    found = labelled(host, **values)
    assert {key: found.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("slices", "mib", "total", "suffix", "expected"),
    [
        ((1, 1), 9984, 81559, "", "1g.10gb"),
        ((7, 7), 40192, 40960, "", "7g.40gb"),
        ((1, 1), 16384, 143771, "+me", "1g.18gb+me"),
        ((3, 1), 20096, 40960, "", "1c.3g.20gb"),
    ],
)
def test_a_mig_profile_is_named_as_nvidias_plugin_names_it(slices, mib, total, suffix, expected):
    assert profile_name(MigDevice("", 0, 0, *slices, mib, suffix=suffix), total << 20) == expected


def test_without_the_gpus_memory_size_the_profile_comes_from_the_drivers_name():
    device = MigDevice("", 0, 0, 3, 3, 40192, name="NVIDIA A100-SXM4-80GB MIG 3g.40gb")
    assert profile_name(device, None) == "3g.40gb"


def test_a_label_whose_value_is_unknown_or_invalid_is_omitted(labelled):
    host = replace(identical_gpus(1, "()", 0, compute_capability=None), driver_version="535.86")
    found = labelled(host, machine="To Be Filled By O.E.M.")
    assert (found["gpu.machine"], found["cuda.driver.rev"]) == ("To-Be-Filled-By-O.E.M", "")
    assert not found.keys() & {"gpu.product", "gpu.memory", "gpu.family", "gfd.timestamp"}


def test_the_confined_agent_detects_a_vgpu_from_the_copy_that_prepare_made(scratch_host):
    root, address = scratch_host.root, "0000:00:05.0"
    records = b"\x01\x04xx" + b"\x00\x16" + b"550.54.10\0" + b"r550_00\0\0\0"
    space = bytearray(256)
    space[0x34], space[0x60:0x62] = 0x60, b"\x01\x68"
    space[0x68 : 0x68 + 31] = b"\x09\x60\x1fVF" + records
    config = root.path(f"/sys/bus/pci/devices/{address}/config")
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_bytes(space[:64])
    assert vgpu.traits(root, [address]) == {}

    config.write_bytes(space)
    vgpu.save_config_spaces(root, [address])
    config.write_bytes(space[:64])

    assert list(vgpu.traits(root, [address]).values()) == ["true", "550.54.10", "r550_00"]


def test_punctuation_is_dropped_as_upstream_drops_it():
    assert label_value("NVIDIA  RTX (A6000) / Ada.") == "NVIDIA-RTX-A6000-Ada"


@given(st.text() | st.text("a-_. ", min_size=60))
def test_any_text_becomes_a_valid_value(text):
    assert re.fullmatch(r"([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?", label_value(text))


def metadata(current, owned):
    return {"labels": current, "annotations": {OWNED_ANNOTATION: owned}}


def test_there_is_no_patch_if_the_labels_are_already_right():
    assert label_patch(metadata({"a": "1", "theirs": "x"}, "a"), {"a": "1"}, True) is None


def test_a_label_that_was_already_right_does_not_become_ours():
    patch = label_patch({"labels": {"nfd": "true"}}, {"nfd": "true", "a": "1"}, True)
    assert patch == {"metadata": metadata({"a": "1"}, "a")}


def test_only_our_own_labels_are_removed():
    patch = label_patch(metadata({"old": "1", "theirs": "x"}, "old"), {}, True)
    assert patch == {"metadata": metadata({"old": None}, None)}


def test_nothing_is_removed_on_an_inconclusive_snapshot():
    patch = label_patch(metadata({"old": "1"}, "old"), {"new": "2"}, False)
    assert patch == {"metadata": metadata({"new": "2"}, "new,old")}
