"""Health and the device plugin together, through real gRPC."""

import asyncio

import pytest
from grpclib import GRPCError

from gpunode.deviceplugin import responses, service
from gpunode.deviceplugin.conflicts import ConflictWatch
from gpunode.deviceplugin.handover import Handover
from gpunode.deviceplugin.manager import serve_plugins
from gpunode.deviceplugin.metrics import AllocateRecorder
from gpunode.node.condition import condition_of
from gpunode.resources import builder
from gpunode.sim.kubelet import StandInKubelet
from gpunode.util.clock import Clock
from gpunode.util.tasks import cancel
from helpers.clock import soon

RESOURCE = "nvidia.com/gpu"


def bug(*_arguments):
    raise KeyError("a bug")


@pytest.fixture
async def stand_in(rig):
    pipeline = rig.pipeline
    recorder = AllocateRecorder(rig.statuses, rig.clock, rig.allocations, pipeline.allocate_failed)
    async with StandInKubelet(rig.root) as kubelet:
        plugins = asyncio.create_task(
            serve_plugins(
                rig.root,
                pipeline.snapshots,
                recorder,
                pipeline.builder.cdi,
                ConflictWatch(rig.root, {}, rig.statuses, Clock()),
                Handover(Clock()),
                rig.statuses,
                Clock(),
            )
        )
        await soon(kubelet.devices.until(lambda _: kubelet.allocatable(RESOURCE)))
        yield kubelet
        await cancel(plugins)


async def test_the_resource_is_withdrawn_before_the_next_pod_and_returns(
    rig, stand_in, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(responses, "container_edits", bug)
        with pytest.raises(GRPCError, match="gpunode failed"):
            await soon(stand_in.admit(RESOURCE, 1))

    assert len(rig.withdrawn) == 4
    assert ("fault", "plugin.allocate_failed") in rig.history
    await soon(stand_in.devices.until(lambda _: not stand_in.allocatable(RESOURCE)))

    await rig.poll(5)
    await soon(stand_in.devices.until(lambda _: stand_in.allocatable(RESOURCE)))
    assert await soon(stand_in.admit(RESOURCE, 1))


async def test_a_bug_in_placement_loses_only_the_preferred_allocation(rig, stand_in, monkeypatch):
    monkeypatch.setattr(service, "prefer", bug)

    assert len((await soon(stand_in.admit(RESOURCE, 2))).devices) == 3
    assert rig.withdrawn == {}


async def test_a_fault_names_the_pod_that_its_gpu_is_allocated_to(rig, stand_in):
    await soon(stand_in.admit(RESOURCE, 1))

    for card in rig.cards[:2]:
        await rig.xid(card, 79)
        await rig.clock.advance(1)
        await soon(rig.statuses.until(lambda status: status.snapshot.history[-1].pods is not None))

    assert [event.pods for event in rig.snapshot.history] == [("default/pod-1",), ()]
    assert "Affected: default/pod-1." in condition_of(rig.snapshot).message


async def test_a_bug_in_building_resources_withdraws_them_while_it_lasts(
    rig, stand_in, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(builder, "plan_devices", bug)
        await rig.poll()
        await soon(stand_in.devices.until(lambda _: not stand_in.allocatable(RESOURCE)))
        assert rig.problems[0] == "agent.part_failed"

    await rig.poll()
    await soon(stand_in.devices.until(lambda _: stand_in.allocatable(RESOURCE)))
