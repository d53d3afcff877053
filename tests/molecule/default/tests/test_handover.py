"""A restart of the agent under real systemd, which the real kubelet must not notice."""

import pytest

from lab import restarts
from lab.node import CONFIG, eventually
from lab.package import next_release

REPLICAS = 20
LAST_START = "InactiveExitTimestampMonotonic"


@pytest.fixture
def shared(node):
    """Gives the node enough devices for all the pods that arrive during a test."""
    restarts.configure(node, f"pools: [{{replicas: {REPLICAS}}}]")
    node.wait_until_served(8 * REPLICAS)


def stored(node):
    return int(node.unit("gpunode", "NFileDescriptorStore"))


@pytest.mark.usefixtures("shared")
def test_no_pod_is_refused_over_a_restart_and_an_upgrade(node, tmp_path):
    node.vm.write("/tmp/next.deb", next_release(tmp_path).read_bytes())
    config = node.vm.read(CONFIG)
    # This makes sure that pods arrive while no agent is running.
    restarts.add_drop_in(node, "gpunode.service", "Service", "ExecStartPre=sleep 3")
    before = restarts.ended_streams(node), node.unit("gpunode-prepare", LAST_START)

    with restarts.arriving_pods(node, interval=2) as (pods, counts):
        node.vm.shell("systemctl restart gpunode; dpkg --install /tmp/next.deb </dev/null")
        node.wait_until_served(8 * REPLICAS)

    assert restarts.failures(node, pods) == {}
    assert node.vm.read(CONFIG) == config
    assert counts == {8 * REPLICAS}
    assert (restarts.ended_streams(node), node.unit("gpunode-prepare", LAST_START)) == before
    assert node.vm.output("journalctl --unit gpunode").count("passed kubelet's connections") == 2
    node.vm.shell("gpunode quarantine 0 --reason test")
    node.wait_for_gpus(7 * REPLICAS)
    node.vm.shell("systemctl stop gpunode")
    node.wait_for_gpus(0)
    assert stored(node) == 0


@pytest.mark.slow
@pytest.mark.usefixtures("shared")
def test_without_the_handover_a_restart_refuses_pods(node):
    settings = "RestartKillSignal=SIGTERM\nExecStartPre=sleep 3"
    restarts.add_drop_in(node, "gpunode.service", "Service", settings)

    with restarts.arriving_pods(node) as (pods, _counts):
        node.vm.shell("systemctl restart gpunode")

    assert restarts.failures(node, pods)


def test_the_gpus_are_withdrawn_if_the_successor_cannot_start(node):
    node.wait_until_served()
    node.vm.write(CONFIG, "log_level: loud\n")

    assert node.vm.shell("systemctl restart gpunode", check=False).returncode != 0

    node.wait_for_gpus(0)
    assert "passed kubelet's connections" in node.vm.output("journalctl --unit gpunode")
    assert stored(node) == 0
    pod = restarts.bind_pod(node, gpus=1)
    eventually("kubelet to refuse the pod", lambda: restarts.failures(node, [pod]))


@pytest.mark.slow
def test_the_gpus_are_withdrawn_if_the_successor_crashes_later(node):
    node.wait_until_served()
    restarts.add_drop_in(node, "gpunode.service", "Service", "RestartSec=600")
    node.vm.shell("systemctl restart gpunode")
    node.wait_until_served()

    node.vm.shell(f"{restarts.SIGNAL_AGENT} KILL")

    node.wait_for_gpus(0)


@pytest.mark.slow
def test_kubelet_does_not_hang_on_a_successor_that_hangs_at_its_start(node):
    node.wait_until_served()
    settings = "ExecStartPre=sleep infinity\nTimeoutStartSec=40"
    restarts.add_drop_in(node, "gpunode.service", "Service", settings)
    node.vm.shell("systemctl restart --no-block gpunode")
    eventually("the handover", lambda: node.unit("gpunode", "SubState") == "start-pre")

    pod = restarts.bind_pod(node, gpus=1)
    restarts.wait_for_admission(node)

    assert pod in restarts.failures(node, [pod])
    node.wait_for_gpus(0)


@pytest.mark.slow
def test_a_restart_does_not_wait_for_a_preparation_that_is_stuck(node):
    stuck = "ExecStart=\nExecStart=sleep infinity"
    restarts.add_drop_in(node, "gpunode-prepare.service", "Service", stuck)
    node.vm.shell("systemctl start --no-block gpunode-prepare")

    node.vm.shell("systemctl restart gpunode", timeout=120)

    assert node.unit("gpunode-prepare", "ActiveState") == "activating"
