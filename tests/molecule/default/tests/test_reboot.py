"""What the node is like after a reboot."""

from lab import restarts
from lab.node import eventually


def test_all_of_it_is_back_by_itself_after_a_reboot_but_for_a_quarantined_gpu(node):
    unlabel = {"metadata": {"labels": {"nvidia.com/gpu.count": None}}}
    node.vm.shell("gpunode simulate xid 48 --gpu 0; gpunode quarantine 7 --reason slow")
    node.wait_until_served(6)
    restarts.shut_down_promptly(node)
    [(pod, container)] = restarts.start_pods(node, 1).items()
    restarts.delay_the_list(node)
    node.vm.shell("systemctl stop gpunode")
    node.cluster.request("PATCH", "nodes/gpu-1", unlabel)
    node.wait_for_gpus(0)

    node.vm.reboot()

    eventually("the pod to return", lambda: node.container_id(pod) not in (None, container))
    node.wait_until_served(7)
    assert [outcome for _, outcome in restarts.holds(node)] == ["released"]
    assert [gpu["fault"] for gpu in node.status()["gpus"]] == [None] * 7 + ["gpu.quarantined"]
    node.vm.shell("gpunode release 7 --reason retested", check=False)
    node.wait_until_served()
    node.wait_for_status("the labels", lambda status: status["node"]["labels_published"])
    assert node.labels["nvidia.com/gpu.count"] == "8"
    assert len(node.gpu_nodes_in(node.start_pod(gpus=2))) == 5
    assert "gpunode_gpus_healthy" in node.vm.output(
        "busybox wget -q -O - http://gpu-1:9400/metrics"
    )

    agent_ready = int(node.unit("gpunode", "ActiveEnterTimestampMonotonic"))
    assert 0 < agent_ready <= int(node.unit("kubelet", "InactiveExitTimestampMonotonic"))
    prepared = int(node.unit("gpunode-prepare", "InactiveEnterTimestampMonotonic"))
    assert 0 < prepared <= int(node.unit("gpunode", "InactiveExitTimestampMonotonic"))
    assert node.unit("gpunode", "NRestarts") == "0"
    assert node.vm.output("sysctl --values fs.inotify.max_user_instances") == "8192"
    assert node.vm.output("sysctl --values fs.inotify.max_user_watches") == "524288"
    assert node.unit("kubelet", "LimitNOFILE") == "1048576"
    assert node.unit("kubelet", "LimitNOFILESoft") == "65536"
    assert {"br_netfilter", "ipmi_msghandler"} <= set(node.vm.output("ls /sys/module").split())
