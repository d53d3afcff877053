"""The running agent never advertises a GPU in a form that conflicts with a pod that has it."""

import json
import shutil
import socket
import uuid

import pytest

from gpunode.sim.faults import CallFault
from helpers.hosts import profile
from lab.support import wait_for

GPUS = [gpu.identity.uuid for gpu in profile("h100x8").gpus]
RESOURCE = "nvidia.com/gpu"
SHARED = [{"replicas": 4}]
UID = str(uuid.UUID(int=7))


@pytest.fixture(autouse=True)
def _kubelet_runs(kubelet):
    kubelet.start()
    kubelet.run_pod("kube-system/proxy")


@pytest.fixture
def checkpoint(kubelet):
    return kubelet.directory / "kubelet_internal_checkpoint"


def admit(kubelet, device_id):
    kubelet.run_pod("ml/a", RESOURCE, [device_id])
    kubelet.checkpoint_pod(uid=UID, gpu=[device_id])


def run_process(scratch_host):
    scratch_host.add_process(10, "trainer")
    scratch_host.write("/proc/10/cgroup", f"0::/kubepods/besteffort/pod{UID}/a1")


def forget_in_a_restart(kubelet, checkpoint):
    kubelet.stop()
    checkpoint.unlink()
    del kubelet.pods["ml/a"]
    kubelet.run_pod("ml/a")
    kubelet.start()


def wait_until_seen(agent):
    agent.wait_for("the pod", lambda status: status["gpus"][2]["pods"] == ["ml/a"])


def healthy_on_gpu_2(session):
    """Returns GPU 2's device IDs that have been Healthy in any list so far."""
    devices = (device for listed in session.lists for device in listed)
    return {device.id for device in devices if device.health == "Healthy" and GPUS[2] in device.id}


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_replica_that_another_plugin_allocated_is_waited_for(
    agent, kubelet, checkpoint, has_checkpoint
):
    with socket.socket(socket.AF_UNIX) as other_plugin:
        other_plugin.bind(str(kubelet.directory / "nvidia-gpu.sock"))
        other_plugin.listen(1000)
        agent.start().wait_for_problem("kubelet.rival_plugin")
        admit(kubelet, f"{GPUS[2]}::1")
        if not has_checkpoint:
            checkpoint.unlink()

    assert healthy_on_gpu_2(kubelet.watching()) == set()
    kubelet.wait_for_healthy({"gpu": 7})
    assert "GPU 2 waits for ml/a" in agent.wait_for_problem("pool.waiting")["seen"]


@pytest.mark.parametrize("state", ["current", "missing", "outdated", "damaged"])
def test_a_gpu_allocated_whole_while_the_agent_was_stopped_is_not_shared(
    agent, kubelet, checkpoint, state
):
    agent.start(pools=SHARED)
    kubelet.wait_for_healthy({"gpu": 32})
    before = kubelet.watching()
    agent.stop()
    admit(kubelet, GPUS[2])
    changes = {
        "missing": checkpoint.unlink,
        "outdated": kubelet.checkpoint_pod,
        "current": lambda: None,
    }
    changes.get(state, lambda: checkpoint.write_text("{"))()

    agent.start(pools=SHARED)

    assert healthy_on_gpu_2(kubelet.watching(after=before)) == set()
    kubelet.wait_for_healthy({"gpu": 28})


@pytest.mark.parametrize("lists_a_static_pod", [True, False])
def test_a_pod_list_that_lacks_a_running_pod_is_not_trusted(
    agent, kubelet, checkpoint, scratch_host, lists_a_static_pod
):
    run_process(scratch_host)
    if lists_a_static_pod:
        scratch_host.write(f"/var/log/pods/ml_a_{UID}/main/0.log", "")
    else:
        kubelet.pods.clear()
    checkpoint.write_text("{")

    agent.start(pools=SHARED)

    assert "kubelet does not say" in agent.wait_for_problem("pool.waiting")["seen"]
    kubelet.wait_for_healthy({"gpu": 0})
    kubelet.run_pod("ml/a", RESOURCE, [GPUS[2]])
    kubelet.wait_for_healthy({"gpu": 28})
    assert healthy_on_gpu_2(kubelet.watching()) <= {GPUS[2]}


@pytest.mark.parametrize("has_log_directory", [True, False])
def test_a_new_node_with_running_pods_and_no_checkpoint_is_healthy_at_once(
    agent, kubelet, checkpoint, scratch_host, has_log_directory
):
    run_process(scratch_host)
    kubelet.run_pod("ml/a")
    if has_log_directory:
        scratch_host.write(f"/var/log/pods/ml_a_{UID}/main/0.log", "")
    checkpoint.unlink(missing_ok=True)

    agent.start()

    kubelet.wait_for_healthy({"gpu": 8})
    assert {device.health for device in kubelet.watching().lists[0]} == {"Healthy"}


def test_a_change_sees_the_pod_although_the_checkpoint_is_deleted(agent, kubelet, checkpoint):
    admit(kubelet, GPUS[2])
    wait_until_seen(agent.start())
    kubelet.wait_for_healthy({"gpu": 8})
    checkpoint.unlink()

    agent.configure(pools=SHARED)
    agent.ask("reload")

    kubelet.wait_for_healthy({"gpu": 28})
    assert healthy_on_gpu_2(kubelet.watching()) == {GPUS[2]}


def test_the_id_of_a_pod_that_ends_during_a_change_is_never_healthy_again(agent, kubelet):
    admit(kubelet, GPUS[2])
    wait_until_seen(agent.start())
    agent.configure(pools=[{"resource": "new"}])
    agent.ask("reload")
    kubelet.wait_for_healthy({"gpu": 0, "new": 7})
    old = kubelet.session_of("gpu")
    del old.lists[:-1]

    del kubelet.pods["ml/a"]  # The checkpoint keeps it, as kubelet's does.

    kubelet.wait_for_healthy({"new": 8})
    assert healthy_on_gpu_2(old) == set()


def test_an_id_kept_healthy_for_a_pod_that_never_returns_can_be_allocated(agent, kubelet):
    kubelet.checkpoint_pod(gpu=[GPUS[2]])
    agent.start(pools=[{"resource": "new"}])
    kubelet.wait_for_healthy({"gpu": 1, "new": 7})

    [response] = kubelet.session_of("gpu").allocate([GPUS[2]])

    assert any(GPUS[2] in device.host_path for device in response.devices)
    kubelet.wait_for_healthy({"gpu": 0, "new": 7})


@pytest.mark.parametrize("agent_runs", [True, False])
def test_a_gpu_stays_with_its_pod_when_kubelet_restarts_without_its_checkpoint(
    agent, kubelet, checkpoint, scratch_host, root, agent_runs
):
    admit(kubelet, GPUS[2])
    run_process(scratch_host)
    wait_until_seen(agent.start())
    before = kubelet.watching()
    saved = root / "run/gpunode/allocations.json"
    wait_for("the saved allocations", lambda: saved.exists() and UID in saved.read_text())
    if not agent_runs:
        agent.kill()

    forget_in_a_restart(kubelet, checkpoint)
    if not agent_runs:
        agent.start()

    assert healthy_on_gpu_2(kubelet.watching(after=before)) == set()
    assert "ml/a has GPU 2" in agent.wait_for_problem("kubelet.allocation_lost")["seen"]
    shutil.rmtree(root / "proc/10")
    kubelet.wait_for_healthy({"gpu": 8})


def test_a_forgotten_container_keeps_its_gpu_when_its_neighbour_gets_a_new_one(
    agent, kubelet, checkpoint, scratch_host
):
    def run(**gpus):
        for container, gpu in gpus.items():
            kubelet.run_pod("ml/a", RESOURCE, [gpu], container)
        pod = {"PodUID": UID, "ResourceName": RESOURCE}
        entries = [{"ContainerName": name, "DeviceIDs": {"-1": [g]}} for name, g in gpus.items()]
        kubelet.write_checkpoint([pod | entry for entry in entries])

    run(first=GPUS[2], second=GPUS[3])
    run_process(scratch_host)
    wait_until_seen(agent.start())
    forget_in_a_restart(kubelet, checkpoint)
    kubelet.wait_for_healthy({"gpu": 6})

    kubelet.watching().allocate([GPUS[0]])
    run(first=GPUS[0])

    kubelet.wait_for_healthy({"gpu": 7})
    assert GPUS[3] not in kubelet.watching().healthy


def test_pods_that_exchange_their_gpus_are_reported_with_the_new_ones(agent, kubelet):
    def run(first, second):
        kubelet.pods.clear()
        kubelet.run_pod("ml/a", RESOURCE, [GPUS[first]])
        kubelet.run_pod("ml/b", RESOURCE, [GPUS[second]])
        kubelet.checkpoint_pod(uid=f"uid-{first}", gpu=GPUS[2:4])

    run(3, 2)
    agent.start().wait_for("the pods", lambda status: status["gpus"][3]["pods"] == ["ml/a"])
    run(2, 3)
    assert agent.ask("explain", gpu="2")["pods"] == ["ml/a"]


def test_an_allocated_gpu_that_cannot_be_read_keeps_its_paths_over_a_restart(agent, kubelet, root):
    admit(kubelet, GPUS[2])
    agent.start().inject(CallFault("GPU_IS_LOST", gpu=2), CallFault("GPU_IS_LOST", gpu=3))
    kubelet.wait_for_healthy({"gpu": 6})
    agent.stop()

    agent.start()

    kubelet.wait_for_healthy({"gpu": 6})
    staged = root / "dev/gpunode/nvidia"
    assert (staged / GPUS[2] / f"nvidia{profile('h100x8').gpus[2].identity.minor}").exists()
    assert not (staged / GPUS[3]).exists()
    spec = json.loads((root / "run/cdi/k8s.device-plugin.nvidia.com-gpu.json").read_text())
    assert GPUS[2] in [device["name"] for device in spec["devices"]]


def test_one_gpu_may_have_all_the_replicas_that_a_resource_can(agent, kubelet):
    agent.start(simulate="t4", pools=[{"replicas": 32_000}])
    session = kubelet.watching()

    assert len(set(session.healthy)) == 32_000
    assert session.allocate(session.healthy[-8192:])
    agent.stop()
    assert "pool.forgetful" not in str(agent.start(simulate="t4").status()["problems"])
