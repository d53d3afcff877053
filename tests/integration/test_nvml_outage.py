"""GPUs return to service after all of them have made NVML hang."""

import asyncio

import pytest

from gpunode.model import DriverState
from gpunode.sim.faults import HANG, CallFault
from gpunode.util.deadline import CHECK_INTERVAL
from gpunode.util.files import write_atomically
from gpunode.vendors.nvidia.nvml.reader import DEADLINE
from helpers.nvml import RunningSource, faulty

pytestmark = pytest.mark.slow
PROMISED_SECONDS = 30
SENSOR = "nvmlDeviceGetTemperature"
ATTACH_SECONDS = DEADLINE + 1
# This code makes a worker wait when it first opens each GPU. It reads the time of the test's clock
# from the file at `path`.
SLOW_TO_ATTACH = """
import functools, pathlib, time, pynvml
get_handle = pynvml.nvmlDeviceGetHandleByIndex
now = lambda: float(pathlib.Path({path!r}).read_text())

@functools.cache
def attach(index):
    end = now() + {seconds}
    while now() < end:
        time.sleep(0.02)
    return get_handle(index)

pynvml.nvmlDeviceGetHandleByIndex = attach
"""


@pytest.fixture
async def source(root, clock):
    source = RunningSource(root, clock)
    yield source
    await source.stop()


# The first outage is long. The second ends just after a poll has isolated two of the good GPUs.
@pytest.mark.parametrize(("is_running", "outage", "dead"), [(True, 60, 5), (False, 32, 7)])
async def test_good_gpus_return_in_time_although_one_stays_dead(source, is_running, outage, dead):
    if is_running:
        await source.start().until_healthy(8, within=1)
    source.inject(CallFault(HANG, SENSOR))
    if not is_running:
        source.start()
    await source.run_for(outage)
    assert source.inventories[-1].driver.state is DriverState.FAILED

    source.inject(CallFault(HANG, SENSOR, gpu=dead))

    assert faulty(await source.until_healthy(7, PROMISED_SECONDS)) == [dead]
    await source.stop()
    assert source.workers == []


async def test_gpus_that_are_all_slow_to_attach_become_healthy_and_stay_healthy(
    source, clock, tmp_path, monkeypatch
):
    time_file = tmp_path / "time"
    write_atomically(time_file, str(clock.now()), durable=False)
    command = list(source.host.nvidia.worker_command)
    code = command.index("-c") + 1
    slow = SLOW_TO_ATTACH.format(path=str(time_file), seconds=ATTACH_SECONDS)
    command[code] = command[code].replace("m.main(", f"exec({slow!r}); m.main(")
    monkeypatch.setattr("gpunode.sim.host.python_command", lambda *_: command)
    source.inject(removed=(3, 4, 5, 6, 7))

    async def publish_time():
        while True:
            await clock.sleep(CHECK_INTERVAL)
            write_atomically(time_file, str(clock.now()), durable=False)

    publishing = asyncio.create_task(publish_time())
    try:
        await source.start().until_healthy(3, within=3 * ATTACH_SECONDS + 2 * PROMISED_SECONDS)
        first_healthy = len(source.inventories)
        await source.run_for(2 * DEADLINE + 1)
    finally:
        publishing.cancel()

    assert DriverState.FAILED in {
        inventory.driver.state for inventory in source.inventories[:first_healthy]
    }
    assert {inventory.healthy_count for inventory in source.inventories[first_healthy:]} == {3}
    assert len(source.workers) == 1
