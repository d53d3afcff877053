"""NVIDIA's source notices when a GPU, the driver or a device node goes away or comes back."""

import os
import shlex
from dataclasses import replace

import pytest

from gpunode.sim.faults import CRASH, CallFault
from gpunode.vendors.nvidia.nvml.retries import FIRST_RETRY
from helpers.agent import COMMAND, ENVIRONMENT
from helpers.clock import soon
from helpers.nvml import SteppedSource, faulty, problem_ids


@pytest.fixture
async def source(root, clock):
    source = SteppedSource(root, clock)
    yield source
    await source.stop()


@pytest.mark.parametrize("function", ["*", "nvmlDeviceGet[!H]*"])
@pytest.mark.parametrize("error", ["GPU_IS_LOST", "UNKNOWN"])
async def test_a_gpu_that_stops_answering_fails_alone_and_recovers(source, error, function):
    await source.poll()

    source.inject(CallFault(error, function, gpu=3))
    inventory = await source.poll()
    assert (faulty(inventory), inventory.healthy_count) == ([3], 7)
    assert "0000:5d:00.0" in inventory.gpus[3].fault.seen

    source.inject()
    assert faulty(await source.poll()) == []


async def test_a_gpu_unreadable_from_the_start_is_reported_and_tried_again(source):
    source.inject(CallFault("UNKNOWN", gpu=0))
    inventory = await source.poll()
    assert (inventory.healthy_count, inventory.problems[0].id) == (7, "gpu.unreadable")

    source.inject()
    assert (await source.poll()).healthy_count == 8


async def test_a_gpu_added_to_the_bus_gets_its_node_and_a_new_nvml_session(source):
    profile = source.host.profile
    source.host.install(replace(profile, gpus=profile.gpus[:7]))
    await source.poll()

    source.host.install(profile)

    assert (await source.poll()).problems[0].id == "gpu.unlisted"
    assert (await source.poll()).healthy_count == 8


async def test_an_unlisted_gpu_is_retried_while_the_others_stay_healthy(source, clock):
    source.inject(unlisted=(2,))
    assert (await source.poll()).problems[0].id == "gpu.unlisted"
    await clock.someone_sleeps(FIRST_RETRY)

    source.inject()
    await clock.advance(FIRST_RETRY)

    async def until_found():
        while (count := (await source.poll()).healthy_count) != 8:
            assert count == 7

    await soon(until_found())


async def test_a_missing_driver_is_reported_and_then_noticed_within_ten_seconds(source, clock):
    source.inject(module_loaded=False, library_installed=False)
    for _ in range(30):
        assert (await source.poll()).problems[0].id == "driver.module_missing"
    source.inject(library_installed=False)
    assert (await source.poll()).problems[0].id == "driver.library_missing"

    source.inject()
    arrival = clock.now()

    assert (await source.poll()).healthy_count == 8
    assert clock.now() - arrival < 10


async def test_a_driver_that_is_installed_late_is_loaded_within_ten_seconds(source, clock, root):
    """The library comes first, and modprobe fails until DKMS has built the module."""
    source.inject(module_loaded=False)
    for _ in range(40):
        inventory = await source.poll()
    assert problem_ids(inventory) == ["driver.module_missing", "devices.prepare_failed"]

    modprobe = root / "sbin/modprobe"
    index = root / f"lib/modules/{os.uname().release}/modules.dep"
    for path in (modprobe, index):
        path.parent.mkdir(parents=True)
        path.touch(0o755)
    load = shlex.join([*COMMAND, "--root", str(root), "simulate", "clear"])
    modprobe.write_text(f"#!/bin/sh\nPYTHONPATH={shlex.quote(ENVIRONMENT['PYTHONPATH'])} {load}\n")
    arrival = clock.now()

    while not (await source.poll()).healthy_count:
        assert clock.now() - arrival < 10
    assert (await source.poll()).problems == ()


async def test_a_deleted_device_node_or_symlink_is_recreated(source, root):
    await source.poll()
    for name in ("dev/nvidia-uvm", "dev/char/120:3"):
        (root / name).unlink()
        assert (await source.poll()).healthy_count == 8
        assert (root / name).exists()


@pytest.mark.parametrize(("effect", "words"), [(CRASH, "Aborted"), ("UNKNOWN", "Unknown Error")])
async def test_a_failed_worker_is_a_fault_and_is_replaced(source, effect, words):
    await source.poll()

    source.inject(CallFault(effect))
    inventory = await source.poll()
    assert (inventory.gpus, inventory.problems[0].id) == ((), "driver.failed")
    assert words in inventory.problems[0].seen

    source.inject()
    assert (await source.poll()).healthy_count == 8
