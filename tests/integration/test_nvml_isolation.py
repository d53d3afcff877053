"""GPUs that make NVML crash or hang are isolated in time, and return when they recover."""

import asyncio
import os
import signal

import pytest

from gpunode.model import CheckOptions, DriverState
from gpunode.sim.faults import CRASH, HANG, KILL, LOST, SEGFAULT, CallFault, Faults
from gpunode.sim.host import SimulatedHost
from gpunode.sim.profile import find_profile, load_profile
from gpunode.vendors.nvidia.checks.library import examine_nvml
from gpunode.vendors.nvidia.nvml.reader import DEADLINE
from gpunode.vendors.nvidia.nvml.retries import FIRST_RETRY, RELEASE_WAIT
from gpunode.vendors.nvidia.source import SLOW_START
from helpers.nvml import LONGEST_POLL_INTERVAL, RunningSource, faulty, problem_ids
from lab.support import wait_for

pytestmark = pytest.mark.slow
PROMISED_SECONDS = 30
SENSOR = "nvmlDeviceGetTemperature"


@pytest.fixture
async def source(root, clock):
    source = RunningSource(root, clock)
    yield source
    await source.stop()


async def start_healthy(source):
    await source.start().until_healthy(8, within=1)


def fewest_healthy(source):
    return min(inventory.healthy_count for inventory in source.inventories)


def has_failed(inventory):
    return inventory.driver.state is DriverState.FAILED


@pytest.mark.parametrize(
    ("effect", "function"),
    [
        (CRASH, "*"),
        (SEGFAULT, "nvmlDeviceGetMigMode"),
        (HANG, SENSOR),
        (KILL, SENSOR),
        (KILL, "nvmlDeviceGetHandleByIndex*"),
    ],
)
async def test_one_bad_gpu_is_isolated_and_the_others_are_never_withdrawn(source, effect, function):
    await start_healthy(source)
    source.inject(CallFault(effect, function, gpu=3))

    inventory = await source.until(faulty, PROMISED_SECONDS)

    assert faulty(inventory) == [3]
    cause = "it does not answer" if effect == HANG else "NVML crashes on it"
    assert f"0000:5d:00.0: {cause}" in inventory.gpus[3].fault.seen
    source.inject()
    await source.until_healthy(8, within=FIRST_RETRY + 2)
    assert (fewest_healthy(source), len(source.workers)) == (7, 1)


@pytest.mark.parametrize(
    ("effect", "function"),
    [
        (HANG, "nvmlDeviceGetHandleByIndex*"),
        (HANG, "nvmlDeviceRegisterEvents"),
        (SEGFAULT, "nvmlEventSetWait*"),
        (KILL, "nvmlEventSetWait*"),
    ],
)
async def test_a_gpu_that_is_bad_from_the_start_does_not_delay_the_others(source, effect, function):
    source.inject(CallFault(effect, function, gpu=5))

    inventory = await source.start().until_healthy(7, within=DEADLINE + 1)

    assert [gpu.index for gpu in inventory.gpus if not gpu.fault] == [0, 1, 2, 3, 4, 6, 7]
    assert not any(map(has_failed, source.inventories))
    # The GPU is in the inventory only if it was identified before it failed.
    assert faulty(inventory) == ([] if "Handle" in function else [5])


@pytest.mark.parametrize(
    ("effects", "is_running"),
    [
        ({0: CRASH, 4: HANG, 7: SEGFAULT}, True),
        (dict.fromkeys([0, 1, 2, 3, 4, 5, 7], HANG), True),
        ({0: HANG, 1: CRASH, 3: HANG, 4: HANG, 5: CRASH, 6: HANG, 7: HANG}, False),
        ({1: KILL, 3: KILL, 4: HANG, 6: KILL}, True),
    ],
    ids=["three mixed", "seven", "seven mixed at the start", "kills"],
)
async def test_several_bad_gpus_are_isolated_as_quickly_as_one(source, effects, is_running):
    if is_running:
        await start_healthy(source)
    source.inject(*(CallFault(effect, SENSOR, gpu) for gpu, effect in effects.items()))
    if not is_running:
        source.start()

    inventory = await source.until(faulty, PROMISED_SECONDS - 3)

    assert faulty(inventory) == sorted(effects)
    await source.run_for(1)
    assert list(filter(None, map(faulty, source.inventories))) == [sorted(effects)] * 2
    assert not any(map(has_failed, source.inventories))


async def test_stalls_that_come_one_after_another_are_each_isolated_in_time(source):
    await start_healthy(source)
    stalled = []
    for gpu in (6, 2, 4):
        stalled.append(gpu)
        source.inject(*(CallFault(HANG, SENSOR, index) for index in stalled))
        await source.until(lambda seen: faulty(seen) == sorted(stalled), PROMISED_SECONDS)
    assert fewest_healthy(source) == 5


async def test_a_gpu_is_retried_soon_although_another_has_long_been_lost(source):
    await start_healthy(source)
    dead = CallFault(LOST, gpu=3)
    source.inject(dead)
    await source.run_for(70)
    source.inject(dead, CallFault(HANG, SENSOR, gpu=5))
    await source.until_healthy(6, PROMISED_SECONDS)

    source.inject(dead)

    assert faulty(await source.until_healthy(7, within=FIRST_RETRY + 2)) == [3]


async def test_a_release_retries_the_gpu_at_once_and_the_next_poll_has_the_result(source):
    still_stalled = CallFault(HANG, SENSOR, gpu=1)
    source.inject(still_stalled, CallFault(CRASH, SENSOR, gpu=5))
    await source.start().until_healthy(6, PROMISED_SECONDS)
    await source.run_for(FIRST_RETRY + 1)
    source.inject(still_stalled)

    source.release()

    assert faulty(await source.until(bool, within=RELEASE_WAIT + 1)) == [1]


async def test_a_gpu_is_isolated_although_another_has_left_the_bus_and_moved_its_index(source):
    await start_healthy(source)
    source.inject(CallFault(HANG, SENSOR, gpu=5), removed=(2,))

    inventory = await source.until(faulty, PROMISED_SECONDS)

    [bad] = [gpu for gpu in inventory.gpus if gpu.fault]
    assert (bad.pci_address, inventory.healthy_count) == ("0000:ab:00.0", 6)
    source.inject(CallFault(HANG, SENSOR, gpu=5))
    assert faulty(await source.until_healthy(7, within=60)) == [5]
    assert not any(map(has_failed, source.inventories))


async def test_workers_that_cannot_be_killed_do_not_prevent_reading_the_good_gpus(
    source, monkeypatch
):
    await start_healthy(source)
    kill, bad = os.kill, [0, 2, 3, 5, 6]

    def kill_unless_stalled(pid, number):
        [subject] = [gpu for process, gpu in source.stuck.processes.items() if process.pid == pid]
        if subject is None or subject.position not in bad:
            kill(pid, number)

    source.inject(*(CallFault(HANG, SENSOR, gpu) for gpu in bad))
    with monkeypatch.context() as patch:
        patch.setattr(os, "kill", kill_unless_stalled)
        try:
            assert faulty(await source.until(faulty, PROMISED_SECONDS)) == bad
            await source.run_for(2 * FIRST_RETRY)
            assert (fewest_healthy(source), len(source.workers)) == (3, len(bad) + 1)

            # A new poller, as after `gpunode pause`, does not call those GPUs again.
            await source.stop()
            await source.start().until_healthy(3, within=1)
        finally:
            for process in source.stuck.processes:
                if process.returncode is None:
                    kill(process.pid, signal.SIGKILL)
                    await asyncio.wait_for(process.wait(), 30)


@pytest.mark.parametrize(
    ("effect", "problem"),
    [(HANG, "driver.hung"), (CRASH, "driver.failed"), (KILL, "driver.failed")],
)
async def test_a_failure_of_every_gpu_is_a_driver_fault_and_all_return_together(
    source, effect, problem
):
    await start_healthy(source)
    source.inject(CallFault(effect, SENSOR))

    inventory = await source.until(has_failed, PROMISED_SECONDS)

    assert (inventory.gpus, problem_ids(inventory)) == ((), [problem])
    source.inject()
    assert (await source.until(bool, within=11)).healthy_count == 8


async def test_a_driver_hang_is_not_blamed_on_the_gpu_that_was_being_read(source):
    await start_healthy(source)
    source.inject(CallFault(HANG, SENSOR, gpu=3), CallFault(HANG, "nvmlInit*"))

    assert problem_ids(await source.until(has_failed, PROMISED_SECONDS)) == ["driver.hung"]
    source.inject()
    assert (await source.until(bool, within=3)).healthy_count == 8


async def test_a_slow_first_start_is_shown_and_given_two_minutes(source):
    source.inject(CallFault(HANG, "nvmlInit*"))
    assert problem_ids(await source.start().until(bool, SLOW_START)) == ["driver.starting"]
    await source.run_for(119 - SLOW_START)
    assert len(source.inventories) == 1

    assert problem_ids(await source.until(bool, within=2)) == ["driver.hung"]


async def test_a_hang_outside_any_gpus_calls_is_a_driver_fault_until_it_ends(source):
    await start_healthy(source)
    source.inject(CallFault(HANG, "nvmlDeviceGetCount*"))
    inventory = await source.until(bool, PROMISED_SECONDS)
    assert (inventory.gpus, problem_ids(inventory)) == ((), ["driver.hung"])

    # The replacement hangs too, which must not be mistaken for a slow start.
    await source.run_for(2 * SLOW_START)
    source.inject()
    await source.until_healthy(8, within=60)
    assert [seen.healthy_count for seen in source.inventories] == [8, 0, 8]


async def freeze_worker_at_gpu_3(source):
    """Stops the worker during a call to GPU 3 that would work in a new worker. Returns its PID."""
    await start_healthy(source)
    source.inject(CallFault(HANG, SENSOR, gpu=3))
    await source.run_for(LONGEST_POLL_INTERVAL + 1)
    [worker] = source.workers
    os.kill(worker, signal.SIGSTOP)
    source.inject()
    return worker


async def test_a_kill_from_outside_is_not_blamed_on_the_gpu_that_was_being_read(source):
    os.kill(await freeze_worker_at_gpu_3(source), signal.SIGKILL)

    assert (await source.until(bool, within=1)).healthy_count == 8


async def test_repeated_kills_from_outside_are_a_driver_fault_and_no_gpus(source):
    await start_healthy(source)
    source.inject(CallFault(HANG, SENSOR, gpu=3))
    await source.run_for(LONGEST_POLL_INTERVAL + 1)
    for next_calls in ([CallFault(HANG, SENSOR, 1)], [CallFault(HANG, SENSOR, 6)], []):
        [worker] = source.workers
        os.kill(worker, signal.SIGSTOP)
        source.inject(*next_calls)
        os.kill(worker, signal.SIGKILL)
        await source.run_for(1)

    inventory = source.inventories[-1]
    assert (problem_ids(inventory), faulty(inventory)) == (["driver.failed"], [])
    assert "Killed" in inventory.problems[0].seen
    assert (await source.until(bool, within=3)).healthy_count == 8


async def test_a_worker_that_a_signal_stopped_is_replaced_and_nothing_is_withdrawn(source):
    worker = await freeze_worker_at_gpu_3(source)

    assert (await source.until(bool, DEADLINE)).healthy_count == 8
    assert worker not in source.workers


async def test_a_single_crash_withdraws_nothing(source):
    worker = await freeze_worker_at_gpu_3(source)
    os.kill(worker, signal.SIGTRAP)
    os.kill(worker, signal.SIGCONT)

    assert (await source.until(bool, within=1)).healthy_count == 8
    assert worker not in source.workers


def test_the_doctor_names_the_gpu_at_which_nvml_crashed(root):
    host = SimulatedHost(root)
    host.install(load_profile(find_profile("mixed")))
    list(host.nvidia.admin.prepare(dry_run=False))
    host.inject(Faults(calls=(CallFault(CRASH, SENSOR, gpu=2),)))

    [problem] = examine_nvml(host.root, host.nvidia.worker_command, CheckOptions(60))

    assert problem.seen == "NVML failed: its process ended (Aborted) while reading GPU 2"


def test_gpunode_release_tries_a_crashing_gpu_and_says_that_it_still_fails(agent):
    agent.start().cli("simulate", "crash", "--gpu", "3")
    assert "GPU 3" in agent.wait_for_problem("gpu.unreadable")["seen"]

    released = agent.ask("release", gpus=["3"], reason="it was reset")

    assert "GPU 3 stays withdrawn" in released["warnings"][0]
    wait_for("the attempt", lambda: "after a release, trying 1 unreadable GPU" in agent.log)
