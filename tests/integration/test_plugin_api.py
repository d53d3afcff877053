"""The device-plugin API of the running agent, driven by grpcio."""

import os
import signal

import grpc
import pytest

from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.sim.faults import CallFault
from lab.support import wait_for


@pytest.fixture
def session(agent, kubelet):
    kubelet.start()
    agent.start()
    return kubelet.watching()


def test_registration_and_the_list(agent, session):
    request = session.request
    assert (request.version, request.resource_name) == ("v1beta1", "nvidia.com/gpu")
    assert request.endpoint == "gpunode-nvidia.com_gpu.sock"
    assert session.options == api.DevicePluginOptions(get_preferred_allocation_available=True)
    assert session.healthy == [gpu["id"] for gpu in agent.status()["gpus"]]
    numa = [[node.id for node in device.topology.nodes] for device in session.lists[0]]
    assert numa == [[0]] * 4 + [[1]] * 4


def test_a_gpu_with_no_numa_node_has_no_hint(agent, kubelet):
    kubelet.start()
    agent.start(simulate="t4")
    [device] = kubelet.watching().lists[0]
    assert not device.HasField("topology")


def test_each_container_gets_exactly_its_own_gpus(agent, session):
    ids = session.healthy

    first, second, empty = session.allocate([ids[0], ids[7]], [ids[2]], [])

    def nodes(response):
        return [sorted(agent.host.root.names(device.host_path)) for device in response.devices]

    shared = ["nvidia-uvm", "nvidia-uvm-tools", "nvidiactl"]
    assert nodes(first) == [shared, ["nvidia2"], ["nvidia5"]]
    assert nodes(second) == [shared, ["nvidia0"]]
    assert {device.permissions for device in first.devices} == {"rw"}
    assert empty == api.ContainerAllocateResponse()


def test_an_unknown_id_is_an_error_and_a_preference_never_is(session):
    ids = session.healthy
    with pytest.raises(grpc.RpcError, match="has no device 'GPU-unknown'"):
        session.allocate([ids[0], "GPU-unknown"])

    assert session.prefer(ids[3:], 2) == ids[4:6]
    assert session.prefer(["GPU-unknown", ids[1]], 5) == [ids[1]]
    assert session.prefer([], 1) == session.prefer(ids, -1) == []
    assert session.prefer(ids, 1, required=ids[:2]) == ids[:2]


def test_pre_start_is_answered(session):
    request = api.PreStartContainerRequest(device_ids=session.healthy)
    response = session.call("PreStartContainer", request, api.PreStartContainerResponse)
    assert response == api.PreStartContainerResponse()


def test_allocate_and_metrics_answer_while_the_driver_hangs(agent, session):
    [worker] = agent.children
    os.kill(worker, signal.SIGSTOP)

    [response] = session.allocate(session.prefer(session.healthy, 2))

    assert len(response.devices) == 3
    assert agent.http().status_code == 200
    assert agent.children == [worker]


def test_a_list_is_sent_for_each_change_of_health_and_for_nothing_else(agent, session):
    ids = session.healthy

    agent.inject(CallFault("GPU_IS_LOST", gpu=3))
    wait_for("seven healthy", lambda: session.healthy == ids[:3] + ids[4:])
    with pytest.raises(grpc.RpcError, match="GPU is lost"):
        session.allocate([ids[3]])
    assert session.allocate([ids[4]])

    agent.inject(CallFault("UNKNOWN"))
    wait_for("none healthy", lambda: session.healthy == [])
    assert [device.id for device in session.lists[-1]] == ids

    agent.inject(CallFault("NOT_SUPPORTED", "*Temperature"))
    wait_for("all healthy", lambda: session.healthy == ids)
    agent.inject()
    agent.wait_for("a new reading", lambda status: status["gpus"][0]["temperature_celsius"])
    assert all(a != b for a, b in zip(session.lists, session.lists[1:], strict=False))
