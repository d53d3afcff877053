"""upgrade.yml, mig.yml and collect.yml, on a node that runs a GPU pod."""

import json
import re

import pytest

from helpers.fleet import Fleet
from lab.lab import NODE
from lab.node import CONFIG, RunningPod
from lab.package import next_release
from lab.playbooks import play, play_and_kill, with_unreachable_host

MIXED = {"simulate": "h100x8", "mig_strategy": "mixed"}
FAULTS = "/run/gpunode/simulation/faults.json"


@pytest.fixture
def pod(node):
    return RunningPod(node, node.start_pod(gpus=1))


@pytest.fixture
def mig_file(node, pod, tmp_path):
    """A mig-parted file that partitions one GPU, which the pod does not use."""
    node.vm.write(CONFIG, json.dumps(MIXED))
    node.vm.shell("gpunode config reload")
    in_use = node.gpu_ids_in(pod.name)
    index = next(gpu["index"] for gpu in node.status()["gpus"] if gpu["id"] not in in_use)
    layout = {"devices": [index], "mig-enabled": True, "mig-devices": {"1g.10gb": 2, "3g.40gb": 1}}
    file = tmp_path / "mig.yaml"
    file.write_text(json.dumps({"version": "v1", "mig-configs": {"x": [layout]}}))
    return str(file)


def assert_partitioned(node):
    node.wait_for_gpus(2, "nvidia.com/mig-1g.10gb")
    assert node.labels["nvidia.com/mig-3g.40gb.count"] == "1"
    assert node.rollout_state == (False, set())


def is_next_release(node):
    return node.vm.output("dpkg-query --show gpunode").endswith("+next")


def test_an_upgrade_of_the_agent_keeps_its_faults(node, pod, tmp_path):
    node.vm.shell("gpunode quarantine 7 --reason slow")

    play("upgrade", gpunode_agent_package=str(next_release(tmp_path)))

    assert is_next_release(node)
    assert node.status()["gpus"][7]["fault"] == "gpu.quarantined"
    assert node.rollout_state == (False, set())
    pod.assert_unharmed()


@pytest.mark.slow
def test_a_downgrade_keeps_the_faults_and_a_cordon_that_was_made_by_hand(node, pod, tmp_path):
    node.vm.write("/var/tmp/next.deb", next_release(tmp_path).read_bytes())
    node.vm.shell("gpunode quarantine 7 --reason slow; dpkg --install /var/tmp/next.deb </dev/null")
    node.wait_until_served(7)
    assert is_next_release(node)
    Fleet(node.cluster).cordon_by_hand(NODE)

    play("upgrade")

    assert not is_next_release(node)
    assert node.status()["gpus"][7]["fault"] == "gpu.quarantined"
    assert node.rollout_state == (True, set())
    pod.assert_unharmed()


def test_a_mig_change_spares_the_pods_of_the_other_gpus(node, pod, mig_file):
    play("mig", gpunode_mig_file=mig_file)

    assert_partitioned(node)
    pod.assert_unharmed()


@pytest.mark.slow
def test_a_mig_change_that_is_killed_is_finished_by_the_next_run(node, pod, mig_file):
    hang = {"effect": "hang", "function": "*CreateCompute*"}
    node.vm.write(FAULTS, json.dumps({"calls": [hang]}))
    play_and_kill("mig", when=lambda: '"start"' in node.vm.read(FAULTS), gpunode_mig_file=mig_file)
    node.vm.shell("""
        # This is the command that holds the host's lock.
        kill -9 $(tr -cd 0-9 </run/gpunode-host.lock)
        gpunode simulate clear
    """)

    play("mig", gpunode_mig_file=mig_file)

    assert_partitioned(node)
    pod.assert_unharmed()


def test_collect_writes_a_report_with_a_row_for_an_unreachable_host(node, tmp_path):
    node.vm.shell("gpunode quarantine 7 --reason slow")

    directory = tmp_path / "out"
    play("collect", *with_unreachable_host(tmp_path), gpunode_collect_directory=str(directory))

    page = (directory / "report.html").read_text()
    assert re.search("(?s)2 hosts; 7 of 8 GPUs.*gpu-2.*could not be reached.*gpu.quarantined", page)
    assert node.vm.output("find /tmp -maxdepth 1 -name 'gpunode.*'") == ""
