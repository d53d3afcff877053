"""The race between our first list and kubelet's admission of the GPU pods that it had."""

import re
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields

from lab.lab import NODE
from lab.node import PODS, RESOURCE, Node, eventually
from lab.support import wait_for

GPU_PODS = 4
DAY = 86400
# No more than tells the two moments, since logging changes the race.
VERBOSE = """
logging:
  vmodule: [{filePattern: client, verbosity: 2}, {filePattern: kubelet, verbosity: 2}]
"""
# The pods' busybox ignores SIGTERM, and each shutdown would wait 90 s for it.
PROMPT_SHUTDOWN = """
    mkdir -p /etc/systemd/system/cri-containerd-.scope.d
    printf '[Scope]\\nKillSignal=SIGKILL\\n' >/etc/systemd/system/cri-containerd-.scope.d/kill.conf
    systemctl daemon-reload
"""
# In seconds since 1970, by the guest's clock, the last as late as can be.
MOMENTS = """
    date +%s.%N -d "$(systemctl show --value --timestamp=us+utc -p ExecMainStartTimestamp kubelet)"
    stat -c %.6Y /var/lib/kubelet/device-plugins/kubelet.sock
    date +%s.%N
"""


@dataclass(frozen=True)
class Boot:
    """Times are in seconds."""

    start_to_socket: float
    socket_to_list: float
    socket_to_admission: float
    start_to_allocatable: float
    refusals: Counter

    def __str__(self):
        refused = "; ".join(f"{count} refused: {why}" for why, count in self.refusals.items())
        return (
            f"After the socket, our list took {self.socket_to_list:.2f} s and "
            f"admission {self.socket_to_admission:.2f} s. {refused or 'None refused.'}"
        )


def seconds_to(words, log, since):
    """By kubelet's own stamp, which is a time of day in UTC. The journal's lags under load."""
    hours, minutes, seconds = map(float, re.search(rf"(\d\d):(\d\d):(\S+) .*{words}", log).groups())
    return (3600 * hours + 60 * minutes + seconds - since) % DAY


def reboot_until_allocatable(node):
    """Returns when that was, by this machine's clock."""

    def status():
        return node.cluster.get(f"nodes/{NODE}")["status"]

    def is_back(now):
        return now["nodeInfo"]["bootID"] != before and now["allocatable"][RESOURCE] == "8"

    before = status()["nodeInfo"]["bootID"]
    # Asking over ssh whether it is up would load the guest in the very seconds that count.
    node.vm.begin_reboot()
    wait_for("allocatable GPUs", lambda: is_back(status()), 900, interval=0.1)
    return time.time()


def refusal(node, pod, earlier_container):
    """Kubelet's reason, or None for a pod that has come back."""

    def settled_status():
        status = node.cluster.get(f"{PODS}/{pod}")["status"]
        has_failed = status["phase"] == "Failed"
        return (has_failed or node.container_id(pod) not in (None, earlier_container)) and status

    status = eventually(f"{pod} to return or fail", settled_status)
    return status["message"] if status["phase"] == "Failed" else None


def reboot(node, pods):
    containers = {pod: node.container_id(pod) for pod in pods}
    allocatable = reboot_until_allocatable(node)
    refusals = Counter(filter(None, (refusal(node, *each) for each in containers.items())))
    started, listening, now = map(float, node.vm.output(MOMENTS).split())
    allocatable += now - time.time()
    log = node.vm.output("journalctl --boot --unit kubelet --output cat")
    return Boot(
        listening - started,
        seconds_to("State pushed for device plugin", log, listening),
        seconds_to('"SyncLoop ADD" source="api"', log, listening),
        allocatable - started,
        refusals,
    )


def boots(node, count):
    pods = []
    for _ in range(count):
        if not pods:
            with ThreadPoolExecutor() as each:
                pods = list(each.map(node.start_pod, [1] * GPU_PODS))
        boot = reboot(node, pods)
        print(boot, flush=True)
        yield boot
        if boot.refusals:
            node.delete_pods()
            pods = []


def report_reboots(count):
    node = Node()
    node.vm.shell("cat >>/etc/kubernetes/kubelet.yaml", input=VERBOSE)
    node.vm.shell(PROMPT_SHUTDOWN)
    measured = list(boots(node, count))
    for span in (field.name for field in fields(Boot) if field.type is float):
        times = [getattr(boot, span) for boot in measured]
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"{span.replace('_', ' ')}: median {statistics.median(times):.2f} s, {spread}")
    refused = sum(boot.refusals.total() for boot in measured)
    print(f"Of {GPU_PODS * count} returning GPU pods, {refused} were refused")
