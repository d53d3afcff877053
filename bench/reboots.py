"""Measures, over reboots, whether kubelet gets the device list before it readmits GPU pods."""

import time
from collections import Counter
from dataclasses import dataclass, fields

from kubelet_log import ADMISSION, LIST, print_spread, seconds_to

from lab import restarts
from lab.lab import NODE
from lab.node import PODS, RESOURCE, eventually
from lab.support import wait_for

GPU_PODS = 4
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
    list_to_admission: float
    start_to_admission: float
    start_to_allocatable: float
    refusals: Counter

    def __str__(self):
        refused = "; ".join(f"{count} refused: {why}" for why, count in self.refusals.items())
        return (
            f"After the socket, our list took {self.socket_to_list:.2f} s and "
            f"admission {self.socket_to_admission:.2f} s. {refused or 'None refused.'}"
        )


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
    to_list, to_admission = (seconds_to(event, log, listening) for event in (LIST, ADMISSION))
    return Boot(
        listening - started,
        to_list,
        to_admission,
        to_admission - to_list,
        listening - started + to_admission,
        allocatable - started,
        refusals,
    )


def report_reboots(node, rounds):
    restarts.shut_down_promptly(node)
    measured, pods = [], []
    for _ in range(rounds):
        pods = pods or [*restarts.start_pods(node, GPU_PODS)]
        measured.append(reboot(node, pods))
        print(measured[-1], flush=True)
        if measured[-1].refusals:
            node.delete_pods()
            pods = []
    for span in (field.name for field in fields(Boot) if field.type is float):
        print_spread(span.replace("_", " "), [getattr(boot, span) for boot in measured])
    refused = sum(boot.refusals.total() for boot in measured)
    print(f"Of {GPU_PODS * rounds} returning GPU pods, {refused} were refused", flush=True)
