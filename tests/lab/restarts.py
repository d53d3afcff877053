"""Restarts of kubelet and of the agent under GPU pods, for the lab's tests and its benchmarks."""

import contextlib
import re
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from lab.image import POD_IMAGE
from lab.kubeadm import KUBELET_CONFIG
from lab.lab import NODE
from lab.node import CONFIG, PODS, RESOURCE, eventually

LATE_SECONDS = 8
POD_RESOURCES = "/var/lib/kubelet/pod-resources/kubelet.sock"
SIGNAL_AGENT = "systemctl kill --kill-who=main gpunode --signal"
# Kubelet creates the pod-resources socket as it begins to run, a moment before its plugin socket.
FREEZE_AGENT = f"""\
#!/bin/sh
{SIGNAL_AGENT} STOP
rm -f {POD_RESOURCES}
exec systemd-run --no-block sh -c \\
    'until [ -S {POD_RESOURCES} ]; do sleep 0.2; done; sleep {LATE_SECONDS}; {SIGNAL_AGENT} CONT'
"""
GPU_INIT_CONTAINER = {
    "name": "init",
    "image": POD_IMAGE,
    "imagePullPolicy": "Never",
    "command": ["/bin/busybox", "true"],
    "resources": {"limits": {RESOURCE: 1}},
}


def add_drop_in(node, unit, section, text):
    node.vm.write(f"/etc/systemd/system/{unit}.d/lab.conf", f"[{section}]\n{text}\n")
    node.vm.shell("systemctl daemon-reload")


def delay_the_list(node):
    """Freezes the agent at every start of kubelet, so that its list comes LATE_SECONDS late."""
    node.vm.write("/srv/freeze-agent", FREEZE_AGENT)
    add_drop_in(node, "kubelet.service", "Service", "ExecStartPre=sh /srv/freeze-agent")


def shut_down_promptly(node):
    """The pods' busybox ignores SIGTERM, and each shutdown would otherwise wait 90 s for it."""
    add_drop_in(node, "cri-containerd-.scope", "Scope", "KillSignal=SIGKILL")


def configure(node, text):
    node.vm.shell(f"cat >>{CONFIG}; gpunode config reload", input=f"\n{text}\n")


def set_resolv_conf(node, path):
    node.vm.shell(f"""sed -i 's,^resolvConf:.*,resolvConf: "{path}",' {KUBELET_CONFIG}""")


def start_pods(node, count, **more_spec):
    """Starts pods with one GPU each, and returns their containers' IDs by pod name."""
    with ThreadPoolExecutor() as executor:
        pods = list(executor.map(lambda _: node.start_pod(1, **more_spec), range(count)))
    return {pod: node.container_id(pod) for pod in pods}


def failures(node, pods):
    """Returns why kubelet has failed each of these pods that it has failed."""
    statuses = {pod["metadata"]["name"]: pod["status"] for pod in node.cluster.get(PODS)["items"]}
    return {pod: statuses[pod]["message"] for pod in pods if statuses[pod]["phase"] == "Failed"}


def bind_pod(node, gpus=0, **more_spec):
    """Creates a pod on the node, without the scheduler. Kubelet admits it, but cannot start it."""
    name = f"pod-{uuid.uuid4().hex[:8]}"
    container = {"name": "main", "image": POD_IMAGE, "resources": {"limits": {RESOURCE: gpus}}}
    container["volumeMounts"] = [{"name": "absent", "mountPath": "/absent"}]
    spec = {"nodeName": NODE, "containers": [container], "terminationGracePeriodSeconds": 0}
    spec |= {"hostNetwork": True, "volumes": [{"name": "absent", "configMap": {"name": "absent"}}]}
    node.cluster.request("POST", PODS, {"metadata": {"name": name}, "spec": spec | more_spec})
    return name


def wait_for_admission(node):
    """Waits until kubelet has admitted or failed every pod so far, and has reported the failures.

    Kubelet admits pods in the order of their creation, so it is done when it has failed a new one.
    """
    for _ in range(2):  # It reports the failures of one batch in any order.
        marker = bind_pod(node, nodeSelector={"matches": "nothing"})
        eventually("kubelet to admit its pods", lambda pod=marker: failures(node, [pod]))
        node.cluster.request("DELETE", f"{PODS}/{marker}")


def restart_kubelet(node):
    node.vm.shell("systemctl restart kubelet")
    wait_for_admission(node)


def holds(node):
    """Returns the seconds and the outcome of each hold of this boot, from the journal."""
    fields = "GPUNODE_HOLD_SECONDS", "GPUNODE_HOLD_OUTCOME"
    log = node.vm.output(
        f"journalctl --boot --unit gpunode --output export --output-fields {','.join(fields)}"
    )
    seconds, outcomes = (re.findall(rf"^{field}=(.*)", log, re.M) for field in fields)
    return list(zip(map(float, seconds), outcomes, strict=True))


def ended_streams(node):
    """Returns how often kubelet has lost a plugin's stream in this boot, and so its devices."""
    return node.vm.output("journalctl --boot --unit kubelet").count("ListAndWatch ended")


@contextlib.contextmanager
def arriving_pods(node, interval=1):
    """Binds a GPU pod to the node at each interval, and notes the Node's allocatable count.

    It yields the list of the pods' names and the set of the counts, which grow as the block runs.
    """
    pods, counts, is_over = [], set(), threading.Event()

    def arrive():
        deadline = time.monotonic() + 600
        while time.monotonic() < deadline:
            pods.append(bind_pod(node, gpus=1))
            counts.add(int(node.cluster.get(f"nodes/{NODE}")["status"]["allocatable"][RESOURCE]))
            if is_over.wait(interval):
                return

    with ThreadPoolExecutor() as executor:
        arrivals = executor.submit(arrive)
        try:
            yield pods, counts
        finally:
            is_over.set()
        arrivals.result()
    wait_for_admission(node)
