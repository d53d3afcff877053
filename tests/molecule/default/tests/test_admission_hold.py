"""A restart of the real kubelet fails no GPU pod, even if the agent's list is late."""

import pytest

from gpunode.deviceplugin.hold.holder import MAX_HOLD_SECONDS
from gpunode.kubelet.checkpoint import FILE as CHECKPOINT
from lab import restarts
from lab.image import OLDEST_KUBELET
from lab.lab import NODE
from lab.node import eventually
from lab.snapshots import INSTALLED, Snapshot

RESOLVED = "/run/systemd/resolve/resolv.conf"
HOLDER = "$(pgrep -f 'hold[.]holder')"
SLOW_TO_BECOME_KUBELET = """\
#!/bin/sh
exec sh -c 'sleep 3; exec /srv/kubelet "$@"' sh "$@"
"""


def _start_pod(node):
    node.wait_until_served()
    restarts.start_pods(node, 1, name="job", initContainers=[restarts.GPU_INIT_CONTAINER])


def _start_pod_under_oldest_kubelet(node):
    node.vm.shell(f"ln -sf {OLDEST_KUBELET} /usr/bin/kubelet")
    restarts.restart_kubelet(node)
    _start_pod(node)


# Kubelet fails such a pod if its GPU is not Healthy, although the pod's main container is running.
WITH_POD = Snapshot("with-gpu-init-container", INSTALLED, _start_pod)
pytestmark = pytest.mark.starts_from(WITH_POD)
ON_OLDEST = pytest.mark.starts_from(Snapshot("oldest", INSTALLED, _start_pod_under_oldest_kubelet))


def assert_survives_a_restart(node):
    container = node.container_id("job")
    restarts.restart_kubelet(node)
    assert node.container_id("job") == container


def test_without_the_hold_a_late_list_fails_the_running_pod(node):
    restarts.configure(node, "hold_admission: false")
    restarts.delay_the_list(node)

    restarts.restart_kubelet(node)

    assert "no healthy devices present" in restarts.failures(node, ["job"])["job"]


@pytest.mark.parametrize(
    "version", ["v1.34", pytest.param("v1.30", marks=[pytest.mark.slow, ON_OLDEST])]
)
def test_kubelet_waits_for_a_late_list_at_resolveds_file(node, version):
    restarts.delay_the_list(node)

    assert_survives_a_restart(node)

    [(seconds, outcome)] = restarts.holds(node)
    assert (outcome, seconds > 1) == ("released", True)
    assert node.status()["admission_hold"]["file"] == RESOLVED
    running = node.cluster.get(f"nodes/{NODE}")["status"]["nodeInfo"]["kubeletVersion"]
    assert running.startswith(version)
    metrics = node.vm.output("busybox wget -q -O - http://gpu-1:9400/metrics")
    assert 'gpunode_kubelet_holds_total{outcome="released"} 1' in metrics
    assert node.vm.output("grep -c LEASE /proc/locks || true") == "0"


@pytest.mark.parametrize(
    "resolv_conf",
    [
        "/etc/resolv.conf",
        pytest.param("", marks=pytest.mark.slow, id="empty"),
        pytest.param("", marks=[pytest.mark.slow, ON_OLDEST], id="empty, v1.30"),
    ],
)
def test_kubelet_waits_at_its_checkpoint_if_resolv_conf_cannot_be_used(node, resolv_conf):
    restarts.set_resolv_conf(node, resolv_conf)
    restarts.delay_the_list(node)

    assert_survives_a_restart(node)

    assert [outcome for _, outcome in restarts.holds(node)] == ["released"]
    node.wait_for_status("the new setting", lambda s: s["admission_hold"]["file"] == CHECKPOINT)


@pytest.mark.parametrize("reason", ["pause", pytest.param("pool change", marks=pytest.mark.slow)])
def test_a_pod_whose_gpu_is_unhealthy_on_purpose_survives_and_no_new_pod_gets_it(node, reason):
    if reason == "pause":
        node.vm.shell("gpunode pause --reason test", check=False)
    else:
        restarts.configure(node, "pools: [{replicas: 2, resource: gpu.shared}]")
    node.wait_for_gpus(0)
    container = node.container_id("job")

    node.vm.shell("systemctl restart kubelet")
    newcomer = restarts.bind_pod(node, gpus=1)
    restarts.wait_for_admission(node)

    assert restarts.failures(node, ["job", newcomer]).keys() == {newcomer}
    assert node.container_id("job") == container
    node.wait_for_gpus(0)


@pytest.mark.slow
def test_a_restart_of_the_agent_just_after_one_of_kubelet_fails_no_pod(node):
    container = node.container_id("job")
    # The agent is then restarted after systemd has forked, and before the process is kubelet.
    node.vm.shell("mv /usr/bin/kubelet /srv/kubelet")
    node.vm.write("/usr/bin/kubelet", SLOW_TO_BECOME_KUBELET)
    node.vm.shell("chmod +x /usr/bin/kubelet")

    node.vm.shell("systemctl restart kubelet; systemctl restart gpunode")
    restarts.wait_for_admission(node)

    assert node.container_id("job") == container
    assert [outcome for _, outcome in restarts.holds(node)] == ["released"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "limit"),
    [
        (f"{restarts.SIGNAL_AGENT} KILL", 5),
        (f"kill -STOP {HOLDER}; {restarts.SIGNAL_AGENT} CONT", 10),
        ("true", MAX_HOLD_SECONDS + 5),
        (f"kill -STOP {HOLDER}", 45 + 5),
    ],
    ids=["agent killed", "holder frozen", "agent frozen", "both frozen"],
)
def test_kubelet_goes_on_whatever_happens_to_the_agent(node, mishap, limit):
    def is_waiting():
        return "BREAKER" in node.vm.read("/proc/locks")

    # Without systemd's watchdog, a frozen agent stays frozen.
    restarts.add_drop_in(node, "gpunode.service", "Service", "WatchdogSec=0")
    node.vm.shell("systemctl restart gpunode")
    node.wait_until_served()
    node.vm.shell(f"{restarts.SIGNAL_AGENT} STOP; systemctl restart kubelet")
    eventually("kubelet to be held", is_waiting)

    node.vm.shell(f"""
        {mishap}
        timeout {limit} sh -c 'while grep -q BREAKER /proc/locks; do sleep 0.2; done'
    """)

    restarts.wait_for_admission(node)
