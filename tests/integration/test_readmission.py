"""A restarted kubelet sees a running pod's Unhealthy device as Healthy until it has the pod."""

import shutil
import uuid

import grpc
import pytest

from helpers.hosts import profile
from lab.support import wait_for

GPU = profile("h100x8").gpus[2].identity.uuid
RESOURCE = "nvidia.com/gpu"
UID = str(uuid.UUID(int=7))
REPLICA = f"{GPU}::1"


@pytest.fixture
def restarted(agent, kubelet, scratch_host):
    """Returns a function that withdraws a running pod's GPU, and then restarts kubelet."""
    scratch_host.add_process(10, "trainer")
    scratch_host.write("/proc/10/cgroup", f"0::/kubepods/besteffort/pod{UID}/a1")
    scratch_host.write(f"/var/log/pods/ml_a_{UID}/main/0.log", "")
    kubelet.start()
    kubelet.run_pod("ml/a", RESOURCE, [REPLICA])
    kubelet.checkpoint_pod(uid=UID, gpu=[REPLICA])
    agent.start(pools=[{"replicas": 2}])
    first = kubelet.watching()

    def restart(*command):
        agent.cli(*command, "--reason", "test")
        wait_for("the withdrawal", lambda: not on_the_gpu(first.healthy))
        kubelet.stop()
        kubelet.pods.clear()
        kubelet.serve_pods()
        kubelet.start()
        return kubelet.watching(after=first)

    return restart


def on_the_gpu(device_ids):
    return [device_id for device_id in device_ids if GPU in device_id]


def first_healthy(session):
    return on_the_gpu(device.id for device in session.lists[0] if device.health == "Healthy")


@pytest.mark.parametrize("command", [["pause"], ["quarantine", "2"]])
def test_only_the_pods_own_id_is_healthy_and_no_new_pod_can_get_it(restarted, kubelet, command):
    session = restarted(*command)

    assert first_healthy(session) == [REPLICA]
    with pytest.raises(grpc.RpcError, match="is unhealthy"):
        session.allocate([REPLICA])
    assert REPLICA not in session.prefer(session.healthy, 1)

    kubelet.run_pod("ml/a", RESOURCE, [REPLICA])
    wait_for("the ID to be Unhealthy again", lambda: not on_the_gpu(session.healthy))


def test_a_pod_with_a_gpu_only_in_its_init_container_is_seen_to_be_back(restarted, kubelet):
    session = restarted("pause")
    assert first_healthy(session) == [REPLICA]

    kubelet.run_pod("ml/a")

    wait_for("the ID to be Unhealthy again", lambda: not session.healthy)


def test_the_id_is_unhealthy_again_when_the_pod_ends_before_kubelet_has_it(restarted, root):
    session = restarted("pause")

    shutil.rmtree(root / "proc/10")

    wait_for("the ID to be Unhealthy again", lambda: not session.healthy, timeout=5)


def test_kubelet_is_made_to_show_that_a_running_pod_has_been_deleted(restarted, kubelet):
    session = restarted("quarantine", "2")

    # Kubelet writes its checkpoint after each list, and leaves out a pod that it does not have.
    wait_for("the list to be sent again", lambda: len(session.lists) > 1)
    kubelet.write_checkpoint([])

    wait_for("the ID to be Unhealthy again", lambda: not on_the_gpu(session.healthy))


def test_a_pod_that_is_not_running_does_not_return_to_an_unhealthy_gpu(restarted, root):
    shutil.rmtree(root / "proc/10")

    assert first_healthy(restarted("quarantine", "2")) == []
