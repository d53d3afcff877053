"""The series that the exporter derives from a status."""

from dataclasses import replace

import pytest

from gpunode.config.metrics import DcgmConfig, DcgmCounter
from gpunode.model import (
    AllocateStats,
    Allocation,
    Durations,
    NodeStatus,
    Snapshot,
    SourceState,
    Status,
)
from helpers.hosts import install_host, partitioned_h100s, profile, resource, with_gpu
from helpers.metrics import scrape

GPU = "nvidia.com/gpu"


def status_of(inventory, *allocations, **settings):
    advertised = resource(inventory, **settings)
    snapshot = Snapshot((inventory,), resources={GPU: advertised})
    return Status(snapshot, frozenset([GPU]), node=NodeStatus(name="n1"), allocations=allocations)


def allocation(device_id, pod, container="main", name=GPU):
    return Allocation(name, (device_id,), pod, container=container)


def pod_of(sample):
    return "/".join(sample.labels.get(key, "-") for key in ("namespace", "pod", "container"))


def test_series_have_dcgm_exporters_types_units_and_labels(root):
    used = {"memory_used_bytes": (3 << 20) - 1}
    _, inventory = install_host(root, with_gpu(profile("h100x8"), 5, telemetry=used))

    series = scrape(status_of(inventory))

    expected = {
        "DEV_FB_USED": 2,
        "DEV_POWER_USAGE": inventory.gpus[5].readings.power_watts,
        "DEV_TOTAL_ENERGY_CONSUMPTION": 86_400_000_000,
        "DEV_GPU_UTIL": 0,
        "PROF_PCIE_TX_BYTES": 524_288,
    }
    assert {name: series.value(f"DCGM_FI_{name}", gpu="5") for name in expected} == expected
    assert series.one("DCGM_FI_DEV_POWER_USAGE", gpu="5").labels == {
        "gpu": "5",
        "UUID": inventory.gpus[5].id,
        "pci_bus_id": "00000000:AB:00.0",
        "device": "nvidia5",
        "modelName": "NVIDIA H100 80GB HBM3",
        "Hostname": "n1",
        "DCGM_FI_DRIVER_VERSION": "550.163.01",
    }
    assert "\n# TYPE DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION counter\n" in series.text
    assert series.value("gpunode_gpu_memory_used_bytes", gpu="5") == (3 << 20) - 1


def test_what_a_gpu_does_not_support_has_no_series(root):
    series = scrape(status_of(install_host(root, "t4")[1]))

    assert series.value("DCGM_FI_DEV_DEC_UTIL") == 30
    for absent in (
        "DCGM_FI_PROF",
        "DCGM_FI_DEV_MEMORY_TEMP",
        "DCGM_FI_DEV_VGPU",
        "DCGM_FI_DEV_NVL",
    ):
        assert series.names(absent) == set()


def test_a_counters_file_chooses_fields_names_types_and_labels(root):
    counters = (
        DcgmCounter("dcgm_gpu_temp", "gauge", 'Heat \\ "now"'),
        DcgmCounter("DCGM_FI_DEV_FB_USED_RATIO", "counter"),
        DcgmCounter("DCGM_FI_DEV_VBIOS_VERSION", "label"),
        DcgmCounter("DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT", "gauge"),
    )
    config = DcgmConfig(hostname_label="hostname", counters=counters)

    series = scrape(status_of(install_host(root, "h100x8")[1]), dcgm=config)

    assert series.names("DCGM") | series.names("dcgm") == {
        counter.field for counter in counters[:2]
    }
    labels = series.one("dcgm_gpu_temp", gpu="0").labels
    assert (labels["DCGM_FI_DEV_VBIOS_VERSION"], labels["hostname"]) == ("96.00.74.00.01", "n1")
    assert not labels.keys() & {"DCGM_FI_DRIVER_VERSION", "Hostname"}
    share = (1 << 20) / (85520809984 - 577765376)
    assert series.value("DCGM_FI_DEV_FB_USED_RATIO", gpu="0") == pytest.approx(share)
    assert '# HELP dcgm_gpu_temp Heat \\\\ "now"\n' in series.text


def test_a_shared_gpu_has_one_series_and_an_allocation_for_each_pod(root):
    _, inventory = install_host(root, "h100x8")
    alone, shared, sidecar = (gpu.id for gpu in inventory.gpus[:3])
    allocations = (
        allocation(alone, "a/train", name="nvidia.com/h100"),
        allocation(f"{shared}::0", "a/one"),
        allocation(f"{shared}::1", "b/two"),
        allocation(f"{shared}::2", "b/two"),
        allocation(f"{sidecar}::0", "c/both", "first"),
        allocation(f"{sidecar}::1", "c/both", "second"),
        allocation("0000:01:00.1", "d/network", name="intel.com/sriov"),
    )

    series = scrape(status_of(inventory, *allocations, pools=[{"replicas": 4}]))

    pods = [pod_of(sample) for sample in series.all("DCGM_FI_DEV_POWER_USAGE")]
    assert pods == ["a/train/main", "-/-/-", "c/both/-", *["-/-/-"] * 5]
    assert {pod_of(sample): sample.value for sample in series.all("gpunode_gpu_allocation")} == {
        "a/train/main": 1,
        "a/one/main": 1,
        "b/two/main": 2,
        "c/both/first": 1,
        "c/both/second": 1,
    }
    assert series.value("gpunode_gpus_allocated") == 3
    assert series.value("gpunode_resource_devices_allocated") == 5


def test_each_mig_instance_has_its_own_series_and_pod(root):
    _, inventory = install_host(root, partitioned_h100s())
    gpu = inventory.gpus[1]
    status = status_of(
        inventory, allocation(gpu.topology.slices[3].id, "a/infer"), mig_strategy="single"
    )

    series = scrape(status)

    active = series.one("DCGM_FI_PROF_GR_ENGINE_ACTIVE", pod="infer")
    wanted = {"UUID": gpu.id, "GPU_I_ID": "10", "GPU_I_PROFILE": "1g.10gb"}
    assert (active.value, wanted.items() <= active.labels.items()) == (0.3, True)
    assert len(series.all("DCGM_FI_DEV_GPU_TEMP")) == 56
    assert series.all("DCGM_FI_DEV_FB_FREE") == [], (
        "an instance must not show the whole GPU's value"
    )
    assert series.one("gpunode_gpu_allocation").labels["slice"] == "3"
    assert len(series.all("gpunode_gpu_power_watts")) == 8

    whole = scrape(status, dcgm=DcgmConfig(mig="gpus")).all("DCGM_FI_DEV_FB_FREE")
    assert [pod_of(sample) for sample in whole] == ["-/-/-", "a/infer/main", *["-/-/-"] * 6]


def test_nothing_counts_as_allocated_or_allocatable_until_kubelet_says_so(root):
    status = replace(
        status_of(install_host(root, "t4")[1]), allocations=None, connected_resources=frozenset()
    )

    series = scrape(status)

    assert series.all("gpunode_gpus_allocated") == []
    assert (series.value("gpunode_gpus_healthy"), series.value("gpunode_gpus_allocatable")) == (
        1,
        0,
    )


async def test_readings_are_left_out_when_their_source_is_stale(root, clock):
    status = replace(
        status_of(install_host(root, "t4")[1]), sources={"nvidia": SourceState(True, 0)}
    )
    await clock.advance(26)
    assert scrape(status, clock).value("DCGM_FI_DEV_GPU_TEMP") == 58

    await clock.advance(1)

    series = scrape(status, clock)
    assert series.names("DCGM") | series.names("gpunode_gpu_temp") == set()
    assert series.value("gpunode_source_age_seconds", source="nvidia") == 27


def test_admission_times_fall_into_their_buckets():
    durations = Durations().plus(0.001).plus(0.002).plus(9)

    series = scrape(
        Status(Snapshot(), allocate_stats=AllocateStats({(GPU, "allocate"): durations}))
    )

    buckets = series.all("gpunode_admission_duration_seconds_bucket")
    counts = {sample.labels["le"]: sample.value for sample in buckets}
    assert [counts[le] for le in ("0.0005", "0.001", "0.0025", "2.5", "+Inf")] == [0, 1, 2, 2, 3]
    assert series.value("gpunode_admission_duration_seconds_sum") == pytest.approx(9.003)
