"""The real worker and pynvml over the simulated library, on a clock moved by hand."""

import asyncio
import os
import shlex
import sys
from dataclasses import replace

import pytest

from gpunode.daemon.preparation import Preparation
from gpunode.sim.faults import CRASH, CallFault, Faults, Reading
from gpunode.sim.host import SimulatedHost
from gpunode.sim.profile import find_profile, load_profile
from gpunode.util.worker_client import StuckWorkers
from gpunode.vendors.interface import SourceContext
from gpunode.vendors.nvidia.nvml.retries import FIRST_RETRY
from gpunode.vendors.nvidia.source import NvmlPoller
from gpunode.vendors.pacing import RETRY_INTERVAL
from helpers.agent import COMMAND, ENVIRONMENT
from helpers.clock import soon
from helpers.nvml import faulty
from lab.support import run

POLL_INTERVAL = 5


class Unhurried(SourceContext):
    """Polls come when the test says so, and not when an event would call for one."""

    def request_poll(self):
        pass


class Watch:
    def __init__(self, root, clock):
        self.host = SimulatedHost(root)
        self.host.install(load_profile(find_profile("h100x8")))
        self.clock = clock
        preparation = Preparation(self.host.nvidia, self.host.root, clock, is_confined=False)
        services = Unhurried(clock, lambda: POLL_INTERVAL, preparation.request)
        source = NvmlPoller(
            self.host.root, self.host.nvidia.worker_command, services, StuckWorkers()
        )
        self.source = source.observe()
        self.is_pausing = False

    def inject(self, *calls, **faults):
        self.host.inject(Faults(calls=calls, **faults))

    async def begin_poll(self):
        pending = asyncio.ensure_future(anext(self.source))
        if self.is_pausing:
            await self.clock.advance(await self.clock.someone_sleeps(POLL_INTERVAL, RETRY_INTERVAL))
        self.is_pausing = True
        return pending

    async def poll(self):
        return await soon(await self.begin_poll())

    async def poll_until(self, condition):
        async def poll_on():
            while not condition(inventory := await self.poll()):
                pass
            return inventory

        return await soon(poll_on())


@pytest.fixture
async def watch(root, clock):
    watch = Watch(root, clock)
    yield watch
    await watch.source.aclose()


async def test_every_value_arrives_through_pynvml(watch):
    inventory = await watch.poll()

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


async def test_the_fabrics_health_mask_is_read_with_or_without_a_summary(watch):
    unhealthy_route = 0b10_01_10_10
    masks = (Reading("fabric_health_mask", unhealthy_route, gpu) for gpu in range(3))
    summaries = Reading("fabric_health", 0, gpu=1), Reading("fabric_health", 2, gpu=2)
    watch.inject(readings=(*masks, *summaries))

    gpus = (await watch.poll()).gpus[:4]

    found = [gpu.probes.get("fabric.degraded") for gpu in gpus]
    assert found == [*["a route is unhealthy"] * 3, None]


async def test_links_arrive_with_what_the_gpu_and_its_slot_can_do(watch):
    watch.inject(readings=(Reading("nvlinks_up", 17), Reading("pcie_width", 8)))

    links = (await watch.poll()).gpus[0].links

    assert (links["nvlink.down"].value, links["nvlink.down"].expected) == (17, 18)
    assert (links["pcie.narrow"].value, links["pcie.narrow"].expected) == (8, 16)


async def test_an_older_driver_loses_only_the_readings_that_it_lacks(watch):
    readings = (Reading("unrepairable_memory", True, gpu=0),)
    watch.inject(readings=readings)
    assert (await watch.poll()).gpus[0].probes["memory.unrepairable"] == ""

    newer = "*UnrepairableMemoryFlag_v1", "*GpuFabricInfoV", "*MaxPcieLinkWidth"
    watch.inject(*(CallFault("FUNCTION_NOT_FOUND", name) for name in newer), readings=readings)
    gpu = (await watch.poll()).gpus[0]

    assert [code for code, detail in gpu.probes.items() if detail is not None] == []
    assert (gpu.fault, gpu.meters["fabric_state"], gpu.links["pcie.narrow"].value) == (None, 3, 16)


@pytest.mark.parametrize("error", ["FUNCTION_NOT_FOUND", "NOT_SUPPORTED", "UNKNOWN"])
async def test_a_call_that_fails_alone_costs_only_its_value(watch, error):
    functions = ["nvmlDeviceGetName", "nvmlDeviceGetPowerUsage", "nvmlSystemGetCuda*"]
    watch.inject(*(CallFault(error, function) for function in functions))

    inventory = await watch.poll()

    gpu = inventory.gpus[0]
    assert gpu.product is gpu.readings.power_watts is inventory.driver.compute_api_version is None
    assert (gpu.readings.temperature_celsius, inventory.healthy_count) == (31, 8)
    failed = "nvmlDeviceGetPowerUsage (Unknown Error)" if error == "UNKNOWN" else None
    assert gpu.probes["gpu.readings_fail"] == failed


async def test_a_gpu_whose_every_sensor_fails_is_not_watched(watch):
    sensors = ["*Temperature", "*PowerUsage", "*UtilizationRates", "*ClockInfo"]
    watch.inject(*(CallFault("UNKNOWN", function, gpu=2) for function in sensors))
    assert faulty(await watch.poll()) == [2]


async def test_events_that_keep_failing_are_reported_until_they_work(watch):
    def problems(inventory):
        return [problem.id for problem in inventory.problems]

    watch.inject(CallFault("UNKNOWN", "nvmlEventSetWait*"))
    inventory = await watch.poll_until(problems)
    assert (problems(inventory), inventory.healthy_count) == (["driver.no_events"], 8)

    watch.inject()
    await watch.poll_until(lambda inventory: not problems(inventory))


async def test_what_an_old_library_lacks_is_found_elsewhere(watch):
    functions = [
        "nvmlInitWithFlags",
        "*MemoryInfo_v2",
        "*UUID",
        "*MinorNumber",
        "*GetDriverVersion",
    ]
    watch.inject(*(CallFault("FUNCTION_NOT_FOUND", function) for function in functions))

    inventory = await watch.poll()

    gpu = inventory.gpus[0]
    assert (gpu.id, gpu.device_nodes) == (
        watch.host.profile.gpus[0].identity.uuid,
        ("/dev/nvidia2",),
    )
    assert (gpu.memory_bytes >> 20, inventory.driver.version) == (81559, "550.163.01")


@pytest.mark.parametrize("function", ["*", "nvmlDeviceGet[!H]*"])
@pytest.mark.parametrize("error", ["GPU_IS_LOST", "UNKNOWN"])
async def test_a_gpu_that_stops_answering_fails_alone_and_recovers(watch, error, function):
    await watch.poll()

    watch.inject(CallFault(error, function, gpu=3))
    inventory = await watch.poll()
    assert (faulty(inventory), inventory.healthy_count) == ([3], 7)
    assert "0000:5d:00.0" in inventory.gpus[3].fault.seen

    watch.inject()
    assert faulty(await watch.poll()) == []


async def test_a_gpu_unreadable_from_the_start_is_reported_and_tried_again(watch):
    watch.inject(CallFault("UNKNOWN", gpu=0))
    inventory = await watch.poll()
    assert (inventory.healthy_count, inventory.problems[0].id) == (7, "gpu.unreadable")

    watch.inject()
    assert (await watch.poll()).healthy_count == 8


async def test_a_gpu_added_to_the_bus_gets_its_node_and_a_new_nvml_session(watch):
    whole = watch.host.profile
    watch.host.install(replace(whole, gpus=whole.gpus[:7]))
    await watch.poll()

    watch.host.install(whole)

    assert (await watch.poll()).problems[0].id == "gpu.unlisted"
    assert (await watch.poll()).healthy_count == 8


async def test_a_gpu_that_nvml_left_out_is_looked_for_again_without_a_gap(watch, clock):
    watch.inject(unlisted=(2,))
    assert (await watch.poll()).problems[0].id == "gpu.unlisted"
    await clock.someone_sleeps(FIRST_RETRY)

    watch.inject()
    await clock.advance(FIRST_RETRY)

    async def until_found():
        while (count := (await watch.poll()).healthy_count) != 8:
            assert count == 7

    await soon(until_found())


async def test_every_health_reading_arrives_through_pynvml(watch):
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
    readings = tuple(Reading(name, value, gpu=1) for name, value in values.items())
    watch.inject(CallFault("FUNCTION_NOT_FOUND", "*ClocksEventReasons"), readings=readings)

    sound, sick, *_ = (await watch.poll()).gpus

    assert set(sound.probes.values()) == {None}
    assert sum(detail is not None for detail in sick.probes.values()) == 11
    assert sick.probes["memory.many_retired"] == "61 pages"
    assert {code: link.value for code, link in sick.links.items()} == {
        "nvlink.down": 11,
        "pcie.narrow": 16,
        "pcie.slow": 5,
    }


async def test_the_driver_is_awaited_visibly_and_picked_up_within_ten_seconds(watch, clock):
    watch.inject(module_loaded=False, library_installed=False)
    for _ in range(30):
        assert (await watch.poll()).problems[0].id == "driver.module_missing"
    watch.inject(library_installed=False)
    assert (await watch.poll()).problems[0].id == "driver.library_missing"

    watch.inject()
    arrival = clock.now()

    assert (await watch.poll()).healthy_count == 8
    assert clock.now() - arrival < 10


async def test_a_driver_that_is_installed_late_is_loaded_within_ten_seconds(watch, clock, root):
    """The library comes first, and modprobe fails until DKMS has built the module."""
    watch.inject(module_loaded=False)
    for _ in range(40):
        inventory = await watch.poll()
    assert [each.id for each in inventory.problems] == [
        "driver.module_missing",
        "devices.prepare_failed",
    ]

    modprobe = root / "sbin/modprobe"
    index = root / f"lib/modules/{os.uname().release}/modules.dep"
    for path in (modprobe, index):
        path.parent.mkdir(parents=True)
        path.touch(0o755)
    load = shlex.join([*COMMAND, "--root", str(root), "simulate", "clear"])
    modprobe.write_text(f"#!/bin/sh\nPYTHONPATH={shlex.quote(ENVIRONMENT['PYTHONPATH'])} {load}\n")
    arrival = clock.now()

    while not (await watch.poll()).healthy_count:
        assert clock.now() - arrival < 10
    assert (await watch.poll()).problems == ()


async def test_a_deleted_node_or_link_is_made_again(watch, root):
    await watch.poll()
    for name in ("dev/nvidia-uvm", "dev/char/120:3"):
        (root / name).unlink()
        assert (await watch.poll()).healthy_count == 8
        assert (root / name).exists()


@pytest.mark.parametrize(("effect", "words"), [(CRASH, "Aborted"), ("UNKNOWN", "Unknown Error")])
async def test_a_failed_worker_is_a_fault_and_is_replaced(watch, effect, words):
    await watch.poll()

    watch.inject(CallFault(effect))
    inventory = await watch.poll()
    assert (inventory.gpus, inventory.problems[0].id) == ((), "driver.failed")
    assert words in inventory.problems[0].seen

    watch.inject()
    assert (await watch.poll()).healthy_count == 8


def test_the_worker_starts_without_what_only_the_agent_needs():
    code = "import sys, gpunode.vendors.nvidia.worker.session; print(*sys.modules)"
    loaded = run(sys.executable, "-c", code, env=ENVIRONMENT).stdout.split()

    assert "pynvml" in loaded
    assert {"asyncio", "gpunode.model"}.isdisjoint(loaded)


def test_the_worker_does_not_wait_for_the_agents_slow_imports():
    code = "import sys, gpunode.cli.machine, gpunode.daemon.agent; print(*sys.modules)"
    loaded = run(sys.executable, "-c", code, env=ENVIRONMENT).stdout.split()

    assert "gpunode.vendors.nvidia.nvml.reader" in loaded
    assert {"grpclib", "google.protobuf", "httpx", "prometheus_client"}.isdisjoint(loaded)
