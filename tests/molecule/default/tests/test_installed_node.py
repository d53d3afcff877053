"""The node as site.yml leaves it."""

import json
import re

import pytest

from helpers.metrics import Series
from lab.node import eventually

SHARED_NODES = {"nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"}


def test_the_node_shows_eight_gpus_and_their_labels(node):
    node.wait_for_gpus(8)

    assert node.labels.items() >= {
        ("nvidia.com/gpu.count", "8"),
        ("nvidia.com/gpu.product", "NVIDIA-H100-80GB-HBM3"),
        ("nvidia.com/gpu.memory", "81559"),
        ("nvidia.com/cuda.driver-version.full", "550.163.01"),
        ("feature.node.kubernetes.io/pci-10de.present", "true"),
        ("gpunode/simulated", "true"),
    }


def test_a_pod_that_asks_for_two_gpus_sees_exactly_those(node):
    pod = node.start_pod(gpus=2)

    ids = node.gpu_ids_in(pod)
    gpus = [gpu for gpu in node.status()["gpus"] if gpu["id"] in ids]
    own_nodes = {gpu["device_nodes"][0].removeprefix("/dev/") for gpu in gpus}
    assert len(own_nodes) == 2
    assert node.gpu_nodes_in(pod) == SHARED_NODES | own_nodes
    assert len({gpu["numa_node"] for gpu in gpus}) == 1
    # No driver stands behind a simulated node. Getting that far proves that the cgroup let us by.
    assert "No such device" in node.in_pod(pod, f"cat /dev/{own_nodes.pop()}")


def test_a_pod_that_asks_for_none_sees_none(node):
    pod = node.start_pod(gpus=0)

    assert "null" in node.in_pod(pod, "ls /dev")
    assert node.gpu_nodes_in(pod) == set()


def test_metrics_name_the_pod_and_carry_the_checkup(node):
    pod = node.start_pod(gpus=1)

    def scrape():
        series = Series(node.vm.output("busybox wget -q -O - http://gpu-1:9400/metrics") + "\n")
        has_pod = series.all("gpunode_gpu_allocation", pod=pod)
        return series if has_pod and series.all("gpunode_source_up", source="checkup") else None

    series = eventually("the pod's labels and a checkup", scrape)

    labels = series.one(
        "DCGM_FI_DEV_GPU_TEMP", namespace="default", pod=pod, container="main"
    ).labels
    assert [labels["UUID"]] == node.gpu_ids_in(pod)
    assert len(series.all("DCGM_FI_DEV_GPU_TEMP")) == 8
    assert series.value("gpunode_kubelet_connected") == 1
    # More than the agent's one, which is all that it can see from its own unit.
    assert series.value("gpunode_limit_used", limit="inotify_instances") > 3
    assert series.all("gpunode_doctor_finding") == []


@pytest.mark.slow
def test_who_ties_processes_to_their_pods_by_their_cgroups(node):
    owner, bystander = node.start_pod(gpus=1), node.start_pod(gpus=0)
    [gpu_id] = node.gpu_ids_in(owner)
    index = next(gpu["index"] for gpu in node.status()["gpus"] if gpu["id"] == gpu_id)
    tasks = node.vm.output("ctr --namespace k8s.io tasks list").split()
    pids = {pod: int(tasks[tasks.index(node.container_id(pod)) + 1]) for pod in (owner, bystander)}
    node.vm.shell("; ".join(f"gpunode simulate job {p} --gpu {index}" for p in pids.values()))
    done = node.vm.shell("gpunode who --json --timeout 200", check=False)

    claims = json.loads(done.stdout)["gpus"][index]["claims"]
    assert [(c["state"], c["pod"], c["processes"][0]["pid"]) for c in claims] == [
        ("idle", f"default/{owner}", pids[owner]),
        ("unallocated", f"default/{bystander}", pids[bystander]),
    ]


def test_every_device_node_has_its_link_for_systemd(node):
    targets = node.vm.output("readlink -e /dev/char/120:* /dev/char/121:*").split()

    assert sorted(targets) == sorted(node.vm.output("ls -d /dev/nvidia*").split())
    assert len(targets) == 11


def test_a_lost_gpu_alone_leaves_the_node_and_returns(node):
    node.vm.shell("gpunode simulate lost --gpu 3")
    node.wait_for_gpus(7)
    assert [gpu["index"] for gpu in node.status()["gpus"] if not gpu["healthy"]] == [3]

    node.vm.shell("gpunode simulate clear")
    node.wait_for_gpus(8)


def test_the_doctor_finds_no_problem_at_any_stage(node):
    report = node.doctor()

    # Debian 12's containerd has no CDI, which earns a note.
    notes = ["injection.no_hooks"] if node.status()["cdi"]["obstacle"] else []
    assert [finding["id"] for finding in report["findings"]] == notes
    assert [link["name"] for link in report["links"] if link["state"] != "ok"] == ["reboot"]


def test_the_doctor_tells_our_pods_from_a_container_that_a_reload_would_cut_off(node):
    node.start_pod(gpus=2)
    node.vm.shell("""
        systemd-run --scope --unit hooked --property DevicePolicy=strict setsid -f sleep 600 \\
            </dev/null >/dev/null 2>&1
    """)
    findings = {finding["id"]: finding["seen"] for finding in node.doctor()["findings"]}

    assert re.search(r"containers of sleep \(pid \d+\)$", findings["devices.reload_unsafe"])


def test_the_running_services_got_their_limits(node):
    for unit in ("containerd", "kubelet", "gpunode"):
        soft, hard = map(int, node.open_files_limits(unit))
        assert soft >= 65536, unit
        assert hard >= 1048576, unit
