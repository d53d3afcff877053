"""What a fault does to real pods, and what the cluster is told."""

import json
import time

import pytest

from lab.image import POD_IMAGE
from lab.node import CONFIG, PODS, RESOURCE, eventually, problems

DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"


def test_a_deployment_that_wants_every_gpu_waits_while_nvml_fails(node):
    container = {"name": "main", "image": POD_IMAGE, "imagePullPolicy": "Never"}
    container["resources"] = {"limits": {RESOURCE: 4}}
    pod = {"containers": [container], "hostNetwork": True, "terminationGracePeriodSeconds": 0}
    labels = {"app": "greedy"}
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}

    def pods(phase):
        return [pod for pod in node.cluster.get(PODS)["items"] if pod["status"]["phase"] == phase]

    def are_unschedulable():
        return json.dumps(pods("Pending")).count(f"Insufficient {RESOURCE}") == 2

    node.vm.shell("gpunode simulate error")
    # The Node alone would not do: it also shows 0 for a moment after kubelet has restarted.
    node.wait_until_served(0)
    node.cluster.request("POST", DEPLOYMENTS, {"metadata": {"name": "greedy"}, "spec": spec})
    eventually("two pods that cannot be scheduled", are_unschedulable)
    assert node.wait_for_condition("True")["reason"] == "DriverFailed"
    time.sleep(20)  # A loop makes several pods a second.
    assert len(node.cluster.get(PODS)["items"]) == len(pods("Pending")) == 2

    node.vm.shell("gpunode simulate clear; gpunode release --all --reason fixed", check=False)
    eventually("both pods to run", lambda: len(pods("Running")) == 2)
    assert pods("Failed") == []


def test_with_one_gpu_off_the_bus_seven_run_pods_and_the_cluster_is_told(node):
    victim = node.start_pod(gpus=1)
    container, [held] = node.container_id(victim), node.gpu_ids_in(victim)
    [index] = [gpu["index"] for gpu in node.status()["gpus"] if gpu["id"] == held]

    node.vm.shell(f"gpunode simulate xid 79 --gpu {index}; gpunode simulate lost --gpu {index}")
    node.wait_for_gpus(7)

    def event():
        events = node.cluster.get("events?fieldSelector=involvedObject.kind=Node,reason=Xid79")
        return next(iter(events["items"]), None)

    for words in (held, f"Affected: default/{victim}.", "Drain the node and reboot."):
        assert words in eventually("the Event", event)["message"]
    assert node.wait_for_condition("True")["reason"] == "Xid79"
    assert f"default/{victim}" in node.vm.shell(f"gpunode explain {index}", check=False).stdout
    assert (node.container_id(victim), node.cluster.get("nodes/gpu-1")["spec"]) == (container, {})

    node.delete_pods()
    node.vm.shell(
        "gpunode simulate clear; systemctl kill --signal=KILL gpunode; systemctl restart kubelet"
    )
    node.wait_until_served(7)
    ids = node.gpu_ids_in(node.start_pod(gpus=7))
    assert (len(ids), held in ids) == (7, False)


@pytest.mark.slow
def test_a_full_disk_stops_no_withdrawal_and_a_restart_forgets_nothing(node):
    # The file system is filled elsewhere, or else the agent could take its one page first.
    node.vm.shell("""
        mount --mkdir -t tmpfs -o size=4k full /run/full
        head -c 4096 /dev/zero >/run/full/filler
        mount --bind /run/full /var/lib/gpunode
    """)
    node.vm.shell("gpunode quarantine 2 --reason test", check=False)
    node.vm.shell("systemctl restart gpunode")
    node.wait_until_served(7)
    node.wait_for_status("the warning", lambda status: "No space left" in json.dumps(status))
    node.vm.shell("mount -o remount,size=4m /run/full")
    node.wait_for_status("the write", lambda status: "ledger.unwritable" not in json.dumps(status))


@pytest.mark.slow
def test_a_pause_outlasts_a_restart_of_both_units_and_harms_no_pod(node):
    pod = node.start_pod(gpus=1)
    container = node.container_id(pod)

    node.vm.shell("gpunode pause --reason upgrade; rm /dev/nvidia-uvm; systemctl restart gpunode")
    node.wait_for_gpus(0)
    assert node.wait_for_condition("Unknown")["reason"] == "Maintenance"
    # A paused agent has no worker for NVML. The pod is still protected by the admission hold.
    children = node.vm.output(f"pgrep --list-full --parent {node.unit('gpunode', 'MainPID')}")
    assert ["hold.holder" in child for child in children.splitlines()] == [True], children
    assert node.vm.shell("test -e /dev/nvidia-uvm", check=False).returncode == 1
    node.vm.shell("gpunode resume")

    node.wait_until_served()
    assert node.container_id(pod) == container


def test_the_confined_agent_reads_the_real_kernel_log_and_trusts_only_the_kernel(node):
    node.vm.write(CONFIG, "node: {enabled: false}\n")
    node.vm.shell("""
        sysctl kernel.dmesg_restrict=1
        echo '<4>NVRM: Xid (PCI:0000:00:03): 79, forged' >/dev/kmsg
        systemctl restart gpunode
    """)
    assert [*problems(node.status())] == ["hardware.absent"]
    assert "/dev/kmsg" in node.vm.output(f"ls -l /proc/{node.unit('gpunode', 'MainPID')}/fd")
    assert node.vm.output("gpunode events --json") == "[]"

    node.vm.shell("gpunode bundle --timeout 120 --output /tmp/bundle.tar.gz", check=False)
    logs = node.vm.output("tar -xOf /tmp/bundle.tar.gz --wildcards '*.log'; rm /tmp/bundle.tar.gz")
    assert "] pci 0000:00:" in logs
    assert "kubelet is watching" in logs
    assert "forged" not in logs
