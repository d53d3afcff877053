"""When the runtime is queried about CDI, and how an Allocate waits for the answer."""

import asyncio

import pytest
from grpclib import GRPCError

from gpunode.config.profile import build_profile
from gpunode.config.settings import Config
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.model import Inventory, Resource, Snapshot, Status
from gpunode.resources.injection.cdi_watch import (
    ANSWER_DEADLINE,
    CHECK_INTERVAL,
    REGISTRATION_DEADLINE,
    CdiWatch,
)
from gpunode.runtime import cdi_support
from gpunode.runtime.cri import socket_identity
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import cancel
from helpers.clock import settle, soon
from helpers.model_host import ModelHost

NAMES = ("v/whole", "v/shared")


@pytest.fixture
def statuses():
    resources = {name: Resource(name, Inventory("v", name)) for name in NAMES}
    return StatusStore(Status(Snapshot(resources=resources)))


@pytest.fixture
async def asked(root, statuses, clock, monkeypatch):
    """The times at which the runtime was queried, once the first resource has registered."""
    times = []

    async def find_support(_root):
        times.append(clock.now())
        return cdi_support.CdiSupport(None)

    monkeypatch.setattr(cdi_support, "find_support", find_support)
    task = asyncio.create_task(CdiWatch(Root(root), statuses, clock).run())
    statuses.connected_resources.set(frozenset(NAMES[:1]))
    await settle()
    yield times
    await cancel(task)


async def test_the_runtime_is_queried_once_the_last_resource_has_registered(statuses, clock, asked):
    await clock.advance(REGISTRATION_DEADLINE / 2)
    statuses.connected_resources.set(frozenset(NAMES))
    await settle()
    assert asked == [REGISTRATION_DEADLINE / 2]


async def test_a_resource_that_never_registers_delays_the_query_only_briefly(clock, asked):
    await clock.advance(REGISTRATION_DEADLINE)
    assert asked == [REGISTRATION_DEADLINE]


@pytest.mark.parametrize(("delay", "has_cdi"), [(1, True), (ANSWER_DEADLINE + 1, False)])
async def test_an_allocation_has_the_runtime_asked_at_once_and_waits_a_limited_time(
    root, statuses, clock, monkeypatch, delay, has_cdi
):
    async def find_support(_root):
        await clock.sleep(delay)
        return cdi_support.CdiSupport(None)

    monkeypatch.setattr(cdi_support, "find_support", find_support)
    watch = CdiWatch(Root(root), statuses, clock)
    task, waiting = map(asyncio.create_task, (watch.run(), watch.until_current()))
    await settle()
    assert not waiting.done()

    await clock.advance(min(delay, ANSWER_DEADLINE))

    assert (waiting.done(), watch.obstacle is None) == (True, has_cdi)
    await cancel(task)


class Runtime:
    """A runtime that supports CDI for as long as its socket exists."""

    def __init__(self, root):
        self.socket, self.queries = root / "runtime.sock", 0
        self.hangs = False

    async def find_support(self, root):
        self.queries += 1
        if self.hangs:
            await asyncio.Event().wait()  # The test cancels the watch when it ends.
        if not (run := socket_identity(root, "/runtime.sock")):
            return cdi_support.CdiSupport("it does not answer", has_failed=True)
        return cdi_support.CdiSupport(None, "/runtime.sock", run)


@pytest.fixture
def runtime(root, monkeypatch):
    runtime = Runtime(root)
    monkeypatch.setattr(cdi_support, "find_support", runtime.find_support)
    return runtime


@pytest.fixture
async def watch(root, statuses, clock):
    watch = CdiWatch(Root(root), statuses, clock)
    task = asyncio.create_task(watch.run())
    yield watch
    await cancel(task)


async def allocate(watch):
    waiting = asyncio.create_task(watch.until_current())
    await settle()
    return waiting


@pytest.mark.parametrize("returns", ["before the allocation", "during it"])
async def test_an_allocation_gets_cdi_after_the_runtime_restarts(runtime, watch, clock, returns):
    runtime.socket.touch()
    await allocate(watch)
    runtime.socket.unlink()
    await clock.advance(CHECK_INTERVAL)
    assert watch.obstacle == "it does not answer"

    if returns == "before the allocation":
        runtime.socket.touch()
    assert not watch.is_current
    waiting = await allocate(watch)
    if returns == "during it":
        await clock.advance(2)
        assert not waiting.done()
        runtime.socket.touch()
        await clock.advance(1)

    assert (waiting.done(), watch.obstacle) == (True, None)


async def test_a_runtime_that_never_answers_is_asked_once_for_each_allocation(runtime, watch):
    for count in (1, 2):
        assert (await allocate(watch)).done()
        assert runtime.queries == count


@pytest.fixture
async def host(root, runtime):
    """The real builder and device plugin on one GPU of two partitions, with CDI in use."""
    runtime.socket.touch()
    host = ModelHost(root, count=1)
    host.cards[0].set_mig_layout({1: 3, 2: 3})
    host.configs.set(Config(base_profile=build_profile({"mig_strategy": "single"})))
    host.kubelet.start()
    host.kubelet.has_received_pods = True
    await host.start()
    await host.settle()
    await soon(host.pipeline.builder.cdi.until_current())
    assert host.snapshot.injections["nvidia"].mode == "cdi"
    yield host
    await host.kill()


async def start_allocate(host):
    """Returns the first partition's ID, and the task of an Allocate for it that is waiting."""
    device_id = host.cards[0].mig_devices[0].uuid
    task = asyncio.create_task(host.allocate("nvidia.com/gpu", device_id))
    await host.clock.settle()
    await host.clock.advance(1)
    assert not task.done()
    return device_id, task


@pytest.mark.parametrize("restart_is_noticed", [True, False])
@pytest.mark.parametrize("device_vanishes", [False, True])
@pytest.mark.parametrize("runtime_returns", [True, False])
async def test_a_waiting_allocate_gets_cdi_only_if_the_runtime_returns(
    host, runtime, restart_is_noticed, device_vanishes, runtime_returns
):
    runtime.socket.unlink()
    if restart_is_noticed:
        await host.clock.advance(CHECK_INTERVAL)
    device_id, task = await start_allocate(host)
    if device_vanishes:
        host.cards[0].set_mig_layout({0: 7})
        host.pipeline.monitor.report_poll(host.driver.inventory())
        assert device_id not in [
            partition.id for partition in host.snapshot.gpus[0].topology.slices
        ]

    if runtime_returns:
        runtime.socket.touch()
    await host.clock.advance(1 if runtime_returns else ANSWER_DEADLINE)

    response = api.ContainerAllocateResponse.FromString(await soon(task))
    cdi_names = [device.name for device in response.cdi_devices]
    assert cdi_names == ([f"example.com/gpu={device_id}"] if runtime_returns else [])
    assert any(device_id in device.host_path for device in response.devices) is not runtime_returns


async def test_an_allocate_gets_no_cdi_if_the_restarted_runtime_hangs(host, runtime):
    runtime.socket.unlink()
    runtime.hangs = True
    _, task = await start_allocate(host)

    await host.clock.advance(ANSWER_DEADLINE - 1)

    response = api.ContainerAllocateResponse.FromString(await soon(task))
    assert (len(response.cdi_devices), len(response.devices)) == (0, 2)


async def test_an_unknown_id_is_refused_after_the_wait_and_withdraws_nothing(host, runtime):
    runtime.socket.unlink()
    task = asyncio.create_task(host.allocate("nvidia.com/gpu", "GPU-unknown"))
    await host.clock.settle()
    await host.clock.advance(ANSWER_DEADLINE)

    with pytest.raises(GRPCError, match="has no device"):
        await soon(task)
    assert host.snapshot.resources["nvidia.com/gpu"].healthy_count == 2


async def test_a_runtime_that_keeps_failing_causes_no_further_rebuild(
    root, statuses, clock, runtime
):
    rebuilds = []
    watch = CdiWatch(Root(root), statuses, clock, lambda: rebuilds.append(runtime.queries))
    task = asyncio.create_task(watch.run())
    for _ in range(3):
        assert (await allocate(watch)).done()
    await cancel(task)

    assert (runtime.queries, rebuilds) == (3, [1])
