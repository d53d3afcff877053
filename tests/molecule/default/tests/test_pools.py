"""Changing what is advertised under the pods of a real kubelet."""

import json

import pytest

from gpunode.model import PROFILE_LABEL
from lab.driver import GLIBC_IMAGE
from lab.node import CONFIG, eventually, problems
from lab.snapshots import WITH_NVIDIA_FILES

SHARED = "nvidia.com/gpu.shared"
FEATURES = "/etc/kubernetes/node-feature-discovery"
# The one program here that cannot work without a GPU.
NVIDIA_SMI = "/usr/local/bin/nvidia-smi"


@pytest.fixture
def configure(node):
    original = node.vm.read(CONFIG)

    def configure(text):
        node.vm.write(CONFIG, f"{original}\n{text}")
        node.vm.shell("gpunode config reload")

    return configure


def test_a_profile_waits_for_the_pod_on_one_gpu_over_restarts(node, configure):
    shared = {"renameByDefault": True, "resources": [{"name": "gpu", "replicas": 2}]}
    profiles = {"default": None, "shared": {"version": "v1", "sharing": {"timeSlicing": shared}}}
    configure(f"profiles: {json.dumps(profiles)}")
    pod = node.start_pod(gpus=1)
    container, held = node.container_id(pod), node.gpu_ids_in(pod)

    node.cluster.request(
        "PATCH", "nodes/gpu-1", {"metadata": {"labels": {PROFILE_LABEL: "shared"}}}
    )
    node.wait_for_gpus(14, SHARED)
    node.vm.shell("systemctl kill --signal=KILL gpunode; systemctl restart kubelet")

    node.wait_for_status("the pod's name", lambda s: pod in problems(s).get("pool.waiting", ""))
    # The name comes from the agent's saved record, and the Node still shows its old count.
    # Neither means that the new kubelet has the devices, without which it fails a new pod.
    node.wait_for_status(
        "kubelet to watch both resources",
        lambda status: [row["kubelet_connected"] for row in status["resources"]] == [True, True],
    )
    others = node.gpu_ids_in(node.start_pod(gpus=14, resource=SHARED))
    assert (len(others), held[0] in others) == (7, False)
    assert node.container_id(pod) == container

    node.cluster.request("DELETE", f"namespaces/default/pods/{pod}")
    node.wait_for_gpus(16, SHARED)
    node.wait_for_gpus(0)
    assert node.labels["nvidia.com/gpu.replicas"] == "2"


@pytest.mark.slow
def test_the_labels_reach_nfds_directory_from_the_confined_agent(node, configure):
    configure("labels: {output: file}")
    node.vm.shell("systemctl restart gpunode")
    eventually("the Node's labels to go", lambda: "nvidia.com/gpu.count" not in node.labels)
    assert "\nnvidia.com/gpu.count=8\n" in node.vm.read(f"{FEATURES}/features.d/gpunode")
    configure("")
    eventually("the file to go", lambda: not node.vm.output(f"ls {FEATURES}/features.d"))


@pytest.mark.slow
@pytest.mark.starts_from(WITH_NVIDIA_FILES)
def test_the_mps_daemon_outlasts_the_agent_and_ends_after_its_last_pod(node, configure):
    node.vm.write(NVIDIA_SMI, '#!/bin/sh\necho "$@" >>/run/compute-modes\n')
    node.vm.shell(f"chmod +x {NVIDIA_SMI}")
    gpu = node.status()["gpus"][0]["id"]
    unit = f"gpunode-mps@{gpu}"
    ask = "sh -c 'echo get_default_active_thread_percentage | /usr/bin/nvidia-cuda-mps-control'"
    configure("pools: [{gpus: [0], resource: gpu.shared, replicas: 4, sharing: mps}]")
    node.wait_for_gpus(4, SHARED)
    pod = node.start_pod(gpus=1, resource=SHARED, image=GLIBC_IMAGE)
    daemon = node.unit(unit, "MainPID")
    node.in_pod(pod, "touch /dev/shm/from-the-pod")
    assert node.vm.output(f"ls /proc/{daemon}/root/dev/shm") == "from-the-pod"

    node.vm.shell(f"kill -STOP {daemon}")
    node.wait_for_gpus(0, SHARED)
    node.vm.shell(f"kill -CONT {daemon}; systemctl restart gpunode")
    node.wait_for_gpus(4, SHARED)
    configure("")
    node.wait_for_status("the wait", lambda status: "pool.waiting" in problems(status))
    assert (node.unit(unit, "MainPID"), node.in_pod(pod, ask).strip()) == (daemon, "25.0")

    node.delete_pods()
    node.wait_until_served()
    assert node.unit(unit, "ActiveState") == "inactive"
    modes = [f"--id={gpu} --compute-mode={mode}" for mode in ("EXCLUSIVE_PROCESS", "DEFAULT")]
    assert node.vm.read("/run/compute-modes").splitlines() == modes
