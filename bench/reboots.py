"""Measures, over reboots, whether kubelet gets the device list before it readmits GPU pods."""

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
# Kubelet logs only enough to time the two events, since logging changes the race.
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
# This prints when kubelet started, when it created its socket, and the present time. They are in
# seconds since 1970 by the guest's clock, which is read last to keep its offset accurate.
TIMESTAMPS = """
    date +%s.%N -d "$(systemctl show --value --timestamp=us+utc -p ExecMainStartTimestamp kubelet)"
    stat -c %.6Y /var/lib/kubelet/device-plugins/kubelet.sock
    date +%s.%N
"""


@dataclass(frozen=True)
class Boot:
    """The measurements of one boot. Times are in seconds."""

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
    """Returns the seconds from `since` to the first line of kubelet's log that has these words.

    It uses kubelet's own timestamp, a time of day in UTC, since the journal's lags under load.
    """
    hours, minutes, seconds = map(float, re.search(rf"(\d\d):(\d\d):(\S+) .*{words}", log).groups())
    return (3600 * hours + 60 * minutes + seconds - since) % DAY


def reboot_until_allocatable(node):
    """Reboots the node, and returns when its GPUs became allocatable, by this machine's clock."""

    def status():
        return node.cluster.get(f"nodes/{NODE}")["status"]

    def is_back(now):
        return now["nodeInfo"]["bootID"] != before and now["allocatable"][RESOURCE] == "8"

    before = status()["nodeInfo"]["bootID"]
    # Polling the guest over ssh would load it during the very seconds that are measured.
    node.vm.begin_reboot()
    wait_for("allocatable GPUs", lambda: is_back(status()), 900, interval=0.1)
    return time.time()


def refusal(node, pod, earlier_container):
    """Returns kubelet's reason for refusing a pod, or None if the pod has come back."""

    def settled_status():
        status = node.cluster.get(f"{PODS}/{pod}")["status"]
        has_failed = status["phase"] == "Failed"
        return (has_failed or node.container_id(pod) not in (None, earlier_container)) and status

    status = eventually(f"{pod} to return or fail", settled_status)
    return status["message"] if status["phase"] == "Failed" else None


def reboot(node, pods):
    containers = {pod: node.container_id(pod) for pod in pods}
    allocatable = reboot_until_allocatable(node)
    refusals = Counter(filter(None, (refusal(node, *item) for item in containers.items())))
    started, listening, now = map(float, node.vm.output(TIMESTAMPS).split())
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
            with ThreadPoolExecutor() as executor:
                pods = list(executor.map(node.start_pod, [1] * GPU_PODS))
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
