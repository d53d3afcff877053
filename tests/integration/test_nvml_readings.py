"""Readings reach the inventory through the real worker and pynvml, over the simulated NVML."""

import pytest

from gpunode.sim.faults import CallFault, ReadingOverride
from helpers.nvml import SteppedSource, faulty, problem_ids


@pytest.fixture
async def source(root, clock):
    source = SteppedSource(root, clock)
    yield source
    await source.stop()


async def test_a_gpus_identity_and_readings_are_read_through_pynvml(source):
    inventory = await source.poll()

    gpu = inventory.gpus[5]
    assert (inventory.driver.version, inventory.driver.compute_api_version) == (
        "550.163.01",
        "12.4",
    )
    assert (gpu.product, gpu.serial) == ("NVIDIA H100 80GB HBM3", "0000000000105")
    assert (gpu.pci_address, gpu.numa_node, gpu.device_nodes) == (
        "0000:ab:00.0",
        1,
        ("/dev/nvidia7",),
    )
    assert (gpu.memory_bytes >> 20, gpu.readings.temperature_celsius) == (81559, 28)
    assert (gpu.meters["memory_celsius"], inventory.healthy_count, inventory.problems) == (
        38,
        8,
        (),
    )


async def test_the_fabrics_health_mask_is_read_with_or_without_a_summary(source):
    unhealthy_route = 0b10_01_10_10
    masks = (ReadingOverride("fabric_health_mask", unhealthy_route, gpu) for gpu in range(3))
    summaries = (
        ReadingOverride("fabric_health", 0, gpu=1),
        ReadingOverride("fabric_health", 2, gpu=2),
    )
    source.inject(readings=(*masks, *summaries))

    gpus = (await source.poll()).gpus[:4]

    found = [gpu.probes.get("fabric.degraded") for gpu in gpus]
    assert found == [*["a route is unhealthy"] * 3, None]


async def test_link_readings_include_the_values_that_are_expected(source):
    source.inject(readings=(ReadingOverride("nvlinks_up", 17), ReadingOverride("pcie_width", 8)))

    links = (await source.poll()).gpus[0].links

    assert (links["nvlink.down"].value, links["nvlink.down"].expected) == (17, 18)
    assert (links["pcie.narrow"].value, links["pcie.narrow"].expected) == (8, 16)


async def test_an_older_driver_loses_only_the_readings_that_it_lacks(source):
    readings = (ReadingOverride("unrepairable_memory", True, gpu=0),)
    source.inject(readings=readings)
    assert (await source.poll()).gpus[0].probes["memory.unrepairable"] == ""

    newer = "*UnrepairableMemoryFlag_v1", "*GpuFabricInfoV", "*MaxPcieLinkWidth"
    source.inject(*(CallFault("FUNCTION_NOT_FOUND", name) for name in newer), readings=readings)
    gpu = (await source.poll()).gpus[0]

    assert [code for code, detail in gpu.probes.items() if detail is not None] == []
    assert (gpu.fault, gpu.meters["fabric_state"], gpu.links["pcie.narrow"].value) == (None, 3, 16)


@pytest.mark.parametrize("error", ["FUNCTION_NOT_FOUND", "NOT_SUPPORTED", "UNKNOWN"])
async def test_one_failing_call_loses_only_its_own_value(source, error):
    functions = ["nvmlDeviceGetName", "nvmlDeviceGetPowerUsage", "nvmlSystemGetCuda*"]
    source.inject(*(CallFault(error, function) for function in functions))

    inventory = await source.poll()

    gpu = inventory.gpus[0]
    assert gpu.product is gpu.readings.power_watts is inventory.driver.compute_api_version is None
    assert (gpu.readings.temperature_celsius, inventory.healthy_count) == (31, 8)
    failed = "nvmlDeviceGetPowerUsage (Unknown Error)" if error == "UNKNOWN" else None
    assert gpu.probes["gpu.readings_fail"] == failed


async def test_a_gpu_whose_sensors_all_fail_has_a_fault(source):
    sensors = ["*Temperature", "*PowerUsage", "*UtilizationRates", "*ClockInfo"]
    source.inject(*(CallFault("UNKNOWN", function, gpu=2) for function in sensors))
    assert faulty(await source.poll()) == [2]


async def test_events_that_keep_failing_are_reported_until_they_work(source):
    source.inject(CallFault("UNKNOWN", "nvmlEventSetWait*"))
    inventory = await source.poll_until(problem_ids)
    assert (problem_ids(inventory), inventory.healthy_count) == (["driver.no_events"], 8)

    source.inject()
    await source.poll_until(lambda inventory: not problem_ids(inventory))


async def test_values_that_an_old_library_lacks_come_from_older_calls_or_the_kernel(source):
    functions = [
        "nvmlInitWithFlags",
        "*MemoryInfo_v2",
        "*UUID",
        "*MinorNumber",
        "*GetDriverVersion",
    ]
    source.inject(*(CallFault("FUNCTION_NOT_FOUND", function) for function in functions))

    inventory = await source.poll()

    gpu = inventory.gpus[0]
    assert (gpu.id, gpu.device_nodes) == (
        source.host.profile.gpus[0].identity.uuid,
        ("/dev/nvidia2",),
    )
    assert (gpu.memory_bytes >> 20, inventory.driver.version) == (81559, "550.163.01")


async def test_every_health_reading_is_read_through_pynvml(source):
    values = {
        "uncorrected_ecc_errors": 3,
        "remap_pending": True,
        "remap_failed": True,
        "sram_threshold_exceeded": True,
        "retired_pages": 61,
        "retirement_pending": True,
        "recovery_action": 2,
        "fabric_state": 2,
        "fabric_health": 3,
        "clock_event_reasons": 0xC0,
        "nvlinks_up": 11,
        "gpu_utilization_percent": 99,
    }
    readings = tuple(ReadingOverride(name, value, gpu=1) for name, value in values.items())
    source.inject(CallFault("FUNCTION_NOT_FOUND", "*ClocksEventReasons"), readings=readings)

    healthy, failing, *_ = (await source.poll()).gpus

    assert set(healthy.probes.values()) == {None}
    assert sum(detail is not None for detail in failing.probes.values()) == 11
    assert failing.probes["memory.many_retired"] == "61 pages"
    assert {code: link.value for code, link in failing.links.items()} == {
        "nvlink.down": 11,
        "pcie.narrow": 16,
        "pcie.slow": 5,
    }
