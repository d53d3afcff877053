"""Measures how GPU pods fare over restarts of kubelet and of the agent, and what the hold costs."""

import tempfile
import time
from collections import Counter
from pathlib import Path

from kubelet_log import ADMISSION, LIST, print_spread, seconds_to

from lab import restarts
from lab.node import PODS
from lab.package import next_release, package

REPLICAS = 20
STARTED_AT = """
    date +%s.%N -d "$(systemctl show --value --timestamp=us+utc -p ExecMainStartTimestamp kubelet)"
"""


def loss(node, pod, container):
    """Returns what has happened to a pod's container, or None if it is still running."""
    status = node.cluster.get(f"{PODS}/{pod}")["status"]
    if status["phase"] == "Failed":
        return status["message"]
    [now] = status["containerStatuses"]
    is_running = "running" in now["state"] and now["containerID"].endswith(container)
    return None if is_running else "its container was stopped"


def report_kubelet_restarts(node, rounds):
    """Restarts kubelet, with the list late, under a running pod with a GPU init container."""
    restarts.delay_the_list(node)
    failed, pods = Counter(), {}
    for _ in range(rounds):
        pods = pods or restarts.start_pods(node, 1, initContainers=[restarts.GPU_INIT_CONTAINER])
        restarts.restart_kubelet(node)
        node.wait_until_served()
        if losses := [*filter(None, (loss(node, *item) for item in pods.items()))]:
            failed.update(losses)
            node.delete_pods()
            pods = {}
    print(f"Over {rounds} restarts, {failed.total()} running pods were failed: {dict(failed)}")
    print(f"Holds: {dict(Counter(outcome for _, outcome in restarts.holds(node)))}", flush=True)


def report_start_delay(node, rounds):
    """Restarts kubelet on a healthy node with a running GPU pod, and times its admission."""
    restarts.start_pods(node, 1)
    after_start, after_list = [], []
    for _ in range(rounds):
        restarts.restart_kubelet(node)
        node.wait_until_served()
        started = float(node.vm.output(STARTED_AT))
        log = node.vm.output(f"journalctl --output cat _PID={node.unit('kubelet', 'MainPID')}")
        after_start.append(seconds_to(ADMISSION, log, started))
        after_list.append(after_start[-1] - seconds_to(LIST, log, started))
    print_spread("start to admission", after_start)
    print_spread("list to admission", after_list)


def report_agent_restarts(node, rounds):
    """Restarts the agent and replaces its package in turn, while a pod arrives every second."""
    with tempfile.TemporaryDirectory() as directory:
        node.vm.write("/tmp/0.deb", next_release(Path(directory)).read_bytes())
    node.vm.write("/tmp/1.deb", package().read_bytes())
    restarts.configure(node, f"pools: [{{replicas: {REPLICAS}}}]")
    node.wait_until_served(8 * REPLICAS)
    arrived, refused, counts, seconds = 0, 0, set(), []
    for number in range(rounds):
        is_upgrade = number % 2
        upgrade = f"dpkg --install /tmp/{number // 2 % 2}.deb"
        with restarts.arriving_pods(node) as (pods, seen):
            started = time.monotonic()
            node.vm.shell(upgrade if is_upgrade else "systemctl restart gpunode")
            seconds += [] if is_upgrade else [time.monotonic() - started]
            node.wait_until_served(8 * REPLICAS)
        arrived, counts = arrived + len(pods), counts | seen
        refused += len(restarts.failures(node, pods))
        node.delete_pods()
    print_spread("systemctl restart", seconds)
    print(f"Over {rounds} restarts and upgrades, {refused} of {arrived} pods were refused")
    print(f"The Node's lowest allocatable count was {min(counts)} of {8 * REPLICAS}", flush=True)
