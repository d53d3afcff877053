"""What site.yml promises."""

import re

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


def test_metrics_answer_on_the_nodes_address(node):
    metrics = node.vm.output("busybox wget -q -O - http://gpu-1:9400/metrics")

    assert metrics.count("\nDCGM_FI_DEV_GPU_TEMP{") == 8
    assert 'gpunode_kubelet_connected{resource="nvidia.com/gpu"} 1.0' in metrics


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
    node.vm.shell("gpunode release 3 --reason 'so that its next hold is no longer'")


def test_the_doctor_finds_every_link_whole(node):
    report = node.doctor()

    assert [finding["id"] for finding in report["findings"]] == []
    assert [link["name"] for link in report["links"] if link["state"] != "ok"] == ["reboot"]


def test_the_doctor_tells_our_pods_from_a_container_that_a_reload_would_cut_off(node):
    node.start_pod(gpus=2)
    node.vm.shell("""
        systemd-run --scope --unit hooked --property DevicePolicy=strict setsid -f sleep 600 \\
            </dev/null >/dev/null 2>&1
    """)
    try:
        findings = {finding["id"]: finding["seen"] for finding in node.doctor()["findings"]}
    finally:
        node.vm.shell("systemctl stop hooked.scope")

    assert re.search(r"containers of sleep \(pid \d+\)$", findings["devices.reload_unsafe"])


def test_the_running_services_got_their_limits(node):
    for unit in ("containerd", "kubelet", "gpunode"):
        soft, hard = map(int, node.open_files_limits(unit))
        assert soft >= 65536, unit
        assert hard >= 1048576, unit
