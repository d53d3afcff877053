"""Which pod holds which GPU, when the real kubelet's checkpoint is lost."""

import pytest

from gpunode.kubelet.checkpoint import FILE as CHECKPOINT
from lab.node import CONFIG, PODS, problems

pytestmark = pytest.mark.slow


@pytest.fixture
def pod(node):
    node.wait_until_served()
    name = node.start_pod(gpus=1)
    node.wait_for_status("the pod", lambda s: any(gpu["pods"] for gpu in s["gpus"]))
    return name


def test_a_change_waits_for_a_pod_that_is_in_no_checkpoint(node, pod):
    node.vm.write(CONFIG, node.vm.read(CONFIG) + "\npools: [{replicas: 2}]\n")
    node.vm.shell(f"rm {CHECKPOINT}; gpunode config reload")

    node.wait_for_gpus(14)
    assert pod in problems(node.status())["pool.waiting"]
    node.cluster.request("DELETE", f"{PODS}/{pod}")
    node.wait_for_gpus(16)


def test_a_gpu_that_kubelet_has_forgotten_goes_to_no_second_pod(node, pod):
    container, [held] = node.container_id(pod), node.gpu_ids_in(pod)

    node.vm.shell(f"systemctl stop kubelet; rm {CHECKPOINT}; systemctl start kubelet")
    node.wait_for_status(
        "the loss", lambda s: pod in problems(s).get("kubelet.allocation_lost", "")
    )
    node.vm.shell("systemctl restart gpunode")

    node.wait_until_served(7)
    assert held not in node.gpu_ids_in(node.start_pod(gpus=6))
    assert node.container_id(pod) == container
    node.cluster.request("DELETE", f"{PODS}/{pod}")
    node.wait_until_served(8)
