"""Names, pools, placement, labels and series, on made-up hosts."""

from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.config.profile import build_profile
from gpunode.model import Allocation, AllocationView, ContainerEdits, NodeStatus, Snapshot, Status
from gpunode.resources.placement.packing import pack
from gpunode.resources.transitions import plan_transition
from gpunode.sim.faults import Faults, FileChange
from gpunode.util.labels import is_valid_label
from gpunode.vendors.amd.labels import inventory_labels
from helpers.hosts import amd_inventory, install_host, plan_for, plan_with, profile
from helpers.metrics import scrape


def counts(devices):
    names = [device.config.resource for device in devices if device.config and not device.fault]
    return {name: names.count(name) for name in names}


def changed(host, gpu=None, **files):
    host.inject(Faults(files=tuple(FileChange(name, text, gpu) for name, text in files.items())))
    return amd_inventory(host.root)


def test_single_naming_refuses_different_modes_and_mixed_tells_them_apart(root):
    host, whole = install_host(root, "mi300x")
    assert counts(plan_with(whole)[0]) == {"amd.com/gpu": 8}
    uneven = changed(host, 2, partitions="2", current_compute_partition="DPX")

    devices, [problem] = plan_with(uneven)

    assert (counts(devices), problem.seen) == ({}, "amd.com/gpu would stand for dpx_nps1, spx_nps1")
    mixed = plan_with(uneven, amd={"naming": "mixed"})[0]
    assert counts(mixed) == {"amd.com/spx_nps1": 7, "amd.com/dpx_nps1": 2}
    pooled = plan_with(uneven, pools=[{"slices": ["dpx*"], "resource": "half"}])[0]
    assert counts(pooled) == {"amd.com/gpu": 7, "amd.com/half": 2}
    found = inventory_labels(uneven)
    assert "amd.com/gpu.compute-memory-partition" not in found
    assert found["beta.amd.com/gpu.simd-count.1216"] == "9"


def test_a_gpu_without_partition_modes_keeps_the_plain_name(root):
    assert counts(plan_with(install_host(root, "radeon")[1], amd={"naming": "mixed"})[0]) == {
        "amd.com/gpu": 1
    }


def test_excluding_a_gpu_by_its_address_takes_all_its_partitions(root):
    pools = [{"gpus": ["27:00.0"], "exclude": True}, {"gpus": ["0:0"], "replicas": 3}]

    devices, problems = plan_with(install_host(root, "mi300x-cpx")[1], pools=pools)

    assert (counts(devices), problems) == ({"amd.com/gpu": 56}, [])
    assert devices[0].device_ids == [f"0000:05:00.0::{n}" for n in range(3)]
    assert devices[1].device_ids == ["amdgpu_xcp_0"]


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        ({"resource": "a"}, ["nvidia.com/a", "amd.com/a"]),
        ({"resource": "nvidia.com/a", "products": ["*"]}, ["nvidia.com/a", "amd.com/gpu"]),
        ({"resource": "amd.com/a", "gpus": ["0"]}, ["nvidia.com/gpu", "amd.com/a"]),
        ({"resource": "a", "gpus": ["0"]}, ["nvidia.com/a", "amd.com/gpu"]),
        ({"resource": "a", "gpus": ["0"], "vendor": "amd"}, ["nvidia.com/gpu", "amd.com/a"]),
        ({"resource": "example.com/a"}, ["example.com/a", "amd.com/gpu"]),
        ({"resource": "example.com/a", "vendor": "amd"}, ["nvidia.com/gpu", "example.com/a"]),
    ],
)
def test_a_resource_has_one_vendor_and_a_bare_index_means_the_first_vendor(root, pool, expected):
    host, nvidia = install_host(root, "two-vendors")

    units, _ = plan_for(build_profile({"pools": [pool, pool]}), nvidia, amd_inventory(host.root))

    assert [unit.config.resource for unit in units] == expected


def test_a_fleets_pool_for_nvidia_leaves_an_amd_host_alone(root):
    pools = [{"resource": "nvidia.com/gpu.shared", "replicas": 4}]

    assert counts(plan_with(install_host(root, "radeon")[1], pools=pools)[0]) == {"amd.com/gpu": 1}


def test_a_changed_render_node_is_a_fault_and_a_changed_index_is_not(root):
    [device] = plan_with(install_host(root, "radeon")[1])[0]
    served = plan_transition([device], {}, AllocationView()).remembered
    reply = ContainerEdits(devices={node: node for node in device.device_nodes})

    def fault_after(**change):
        view = AllocationView((Allocation("amd.com/gpu", (device.id,), "a/b", response=reply),))
        return plan_transition([replace(device, **change)], served, view).advertised[0].fault

    assert fault_after(index="1") is None
    assert fault_after(device_nodes=("/dev/dri/renderD129",)).id == "pool.renumbered"


@given(
    st.lists(st.tuples(st.integers(0, 8), st.integers(0, 1)), min_size=1, max_size=8),
    st.integers(1, 40),
)
def test_packing_uses_the_fewest_gpus(gpus, needed):
    free, held = zip(*gpus, strict=True)
    numbers = range(len(gpus))
    scores = [[10 * (a % 2 == b % 2) for b in numbers] for a in numbers]

    taken = pack(scores, free, held, needed)

    assert sum(taken) == min(needed, sum(free))
    assert all(0 <= count <= limit for count, limit in zip(taken, free, strict=True))
    own = {gpu for gpu in numbers if held[gpu]}
    groups = (own.union(group) for size in range(9) for group in combinations(numbers, size))
    fewest = min(len(group) for group in groups if sum(free[gpu] for gpu in group) >= sum(taken))
    assert len(own | {gpu for gpu in numbers if taken[gpu]}) == fewest


@pytest.mark.parametrize(
    ("name", "table", "value"),
    [
        ("", "740C,\t01,\tAMD Instinct MI250X / MI250\n", "AMD_Instinct_MI250X___MI250"),
        ("", "740C,\t02,\tAnother\n740C,\t01,\tThe host's name\r\n", "The_hosts_name"),
        (
            "AMD INSTINCT MI250X (MCM) OAM AC MBA MSFT",
            "",
            "AMD_INSTINCT_MI250X_MCM_OAM_AC_MBA_MSFT",
        ),
        ("(" + "long " * 20, "", "long_" * 12 + "lon"),
    ],
)
def test_any_product_name_makes_a_label_and_affects_no_other(root, name, table, value):
    [gpu] = profile("radeon").amd.gpus
    files = {**gpu.files, "product_name": name, "revision": "0x01"}
    gpu = replace(gpu, pci=replace(gpu.pci, device_id=0x740C), files=files)
    (root / "usr/share/libdrm").mkdir(parents=True)
    (root / "usr/share/libdrm/amdgpu.ids").write_text(table)
    radeon = profile("radeon")

    found = inventory_labels(
        install_host(root, replace(radeon, amd=replace(radeon.amd, gpus=(gpu,))))[1]
    )

    assert found["amd.com/gpu.product-name"] == value
    assert is_valid_label("amd.com/gpu.product-name", value)


def test_pci_ids_names_what_no_other_table_does(root):
    (root / "usr/share/misc").mkdir(parents=True)
    ids = "1001  Other\n\t744c  No\n1002  AMD\n# A note\n"
    ids += "\t744c  Navi 31 [Radeon RX 7900 XT/XTX]\n1003  X\n"
    (root / "usr/share/misc/pci.ids").write_text(ids)

    assert (
        changed(install_host(root, "radeon")[0], product_name="").gpus[0].product
        == "AMD Radeon RX 7900 XT/XTX"
    )


def test_a_virtual_function_is_healthy_named_and_free_of_sentinels(root):
    _, inventory = install_host(root, "mi300x-vf")

    series, found = (
        scrape(Status(Snapshot((inventory,)), node=NodeStatus(name="n1"))),
        inventory_labels(inventory),
    )

    assert inventory.healthy_count == 2
    assert series.one("gpu_health", gpu_id="1").labels == {
        "gpu_id": "1",
        "gpu_partition_id": "NA",
        "card_model": "AMD Instinct MI300X VF",
        "card_series": "AMD Instinct MI300X VF",
        "gpu_compute_partition_type": "none",
        "gpu_memory_partition_type": "none",
        "deployment_mode": "vm_vf",
        "hostname": "n1",
    }
    assert series.names(("gpu_ecc", "gpu_power", "gpu_edge")) == set()
    assert found["feature.node.kubernetes.io/amd-vgpu"] == "true"
    assert "feature.node.kubernetes.io/amd-gpu" not in found


def test_board_values_appear_once_and_every_partition_has_its_health_and_pod(root):
    _, inventory = install_host(root, "mi300x-cpx")
    allocation = Allocation(
        "amd.com/gpu", (inventory.gpus[1].topology.slices[3].id,), "a/b", container="c"
    )

    series = scrape(Status(Snapshot((inventory,)), allocations=(allocation,)), amd_prefix="amd_")

    assert [len(series.all(f"amd_gpu_{n}")) for n in ("health", "total_vram", "power_usage")] == [
        64,
        64,
        8,
    ]
    assert series.value("amd_gpu_nodes_total") == 64
    busy = series.one("amd_gpu_gfx_busy_instantaneous", pod="b")
    assert (busy.value, busy.labels["gpu_id"], busy.labels["gpu_partition_id"]) == (30, "11", "3")
    assert series.value("amd_gpu_total_vram", pod="b") == 24574
    assert series.value("amd_gpu_ecc_correct_total", gpu_id="8") == 2
    assert series.value("amd_gpu_max_clock", gpu_id="0", clock_type="system") == 2100
    assert series.value("amd_gpu_energy_consumed", gpu_id="0") == pytest.approx(900e6 * 15.259)
