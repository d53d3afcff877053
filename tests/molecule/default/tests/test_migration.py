"""migrate.yml and rollback.yml, under a GPU pod that another device plugin has served."""

import os
import re
import sys

import pytest

from helpers.fleet import DAEMONSETS, Fleet, daemonset, pod_spec
from helpers.hosts import profile
from lab.debian import KEYRING
from lab.image import POD_IMAGE, debian_mirror
from lab.lab import NODE
from lab.node import CONFIG, PODS, RunningPod
from lab.playbooks import play, play_and_kill
from lab.snapshots import BARE, Snapshot
from lab.support import PROJECT, run

DEPLOY_LABEL = "nvidia.com/gpu.deploy.device-plugin"
SHARED = "nvidia.com/gpu.shared"
MIGRATED = "gpunode/migrated-from"
POD = "job"


def plugin_daemonset():
    gpus = [gpu.identity for gpu in profile("h100x8").gpus]
    devices = [f"{gpu.uuid}::{n}=/dev/nvidia{gpu.minor}" for gpu in gpus for n in range(2)]
    program = ["/usr/bin/python3", "/srv/plugin/plugin.py", "/var/lib/kubelet/device-plugins"]
    spec = pod_spec(POD_IMAGE, hostNetwork=True, nodeSelector={DEPLOY_LABEL: "true"})
    # The image has no Python, so it uses the host's.
    paths = dict(enumerate(["/usr", "/lib", "/lib64", "/srv/plugin", program[-1]]))
    spec["volumes"] = [{"name": f"v{n}", "hostPath": {"path": path}} for n, path in paths.items()]
    spec["containers"][0] |= {
        "command": [*program, SHARED, *devices],
        "env": [{"name": "PYTHONPATH", "value": "/srv/plugin/gpunode.pyz"}],
        "imagePullPolicy": "Never",
        "volumeMounts": [{"name": f"v{n}", "mountPath": path} for n, path in paths.items()],
    }
    return daemonset("nvidia-device-plugin", spec | {"terminationGracePeriodSeconds": 30})


def start_other_plugin(node):
    """Starts a plugin that shares the GPUs under a name of its own, and a pod that uses one."""
    node.vm.write(CONFIG, "simulate: h100x8\n")
    node.vm.write("/srv/plugin/gpunode.pyz", (PROJECT / "dist/gpunode.pyz").read_bytes())
    node.vm.write("/srv/plugin/plugin.py", (PROJECT / "tests/lab/other_plugin.py").read_text())
    # This creates the simulated GPUs' device nodes.
    node.vm.shell("python3 /srv/plugin/gpunode.pyz prepare; rm -rf /etc/gpunode /run/cdi/*")
    node.cluster.request("PATCH", f"nodes/{NODE}", {"metadata": {"labels": {DEPLOY_LABEL: "true"}}})
    node.cluster.request("POST", DAEMONSETS, plugin_daemonset())
    node.wait_for_gpus(16, SHARED)
    node.start_pod(gpus=1, resource=SHARED, name=POD)


pytestmark = pytest.mark.starts_from(Snapshot("other-plugin", BARE, start_other_plugin))


@pytest.fixture
def pod(node):
    return RunningPod(node, POD)


def assert_gpunode_serves(node):
    [served] = node.status()["resources"]
    assert (served["name"], served["healthy"], served["kubelet_connected"]) == (SHARED, 16, True)


def test_a_migration_and_a_rollback_harm_the_pods_of_neither_plugin(node, pod):
    play("migrate")

    assert_gpunode_serves(node)
    assert node.rollout_state == (False, {MIGRATED})
    pod.assert_unharmed()

    ours = node.start_pod(gpus=1, resource=SHARED)
    Fleet(node.cluster).cordon_by_hand(NODE)
    play("rollback")

    assert (node.status()["shadow"], [*node.status()["rivals"]]) == (True, ["nvidia"])
    assert [key for key in node.labels if re.search("nvidia|gpunode", key)] == [DEPLOY_LABEL]
    assert node.rollout_state == (True, set())
    pod.assert_unharmed()
    node.restart_container(ours)
    assert len(node.gpu_nodes_in(ours)) == 4


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_a_killed_migration_is_finished_by_the_next_run_and_can_follow_a_rollback(node, pod):
    play_and_kill("migrate", when=lambda: node.labels[DEPLOY_LABEL] == "false")
    assert node.rollout_state[0]

    play("migrate")

    assert_gpunode_serves(node)
    assert node.rollout_state == (False, {MIGRATED})
    pod.assert_unharmed()

    ours = node.start_pod(gpus=1, resource=SHARED)
    Fleet(node.cluster).cordon_by_hand(NODE)
    play("rollback")
    node.cluster.request("DELETE", f"{PODS}/{ours}")
    play("migrate")

    assert_gpunode_serves(node)
    assert node.rollout_state == (True, {MIGRATED})
    pod.assert_unharmed()


@pytest.mark.slow
def test_a_preview_changes_nothing_and_a_shadow_installs_with_no_repository(node, pod, tmp_path):
    assert f"Would label {NODE} {DEPLOY_LABEL}=false" in play("migrate", "--check").text
    assert node.vm.output("ls /etc /usr/bin | grep -c gpunode || true") == "0"
    assert node.rollout_state == (False, set())

    run("ansible-galaxy", "collection", "build", PROJECT, cwd=tmp_path)
    source = f"deb [signed-by={KEYRING}] {debian_mirror()} {os.environ['SUITE']} main"
    pack = [sys.executable, PROJECT / "packaging/offline/pack.py", "--output", tmp_path]
    archive = run(*pack, "--source", source, timeout=900).stdout.strip()
    node.vm.shell("rm -r /srv/packages")

    played = play(
        "migrate", gpunode_migrate_shadow_only=True, gpunode_agent_offline_archive=archive
    )

    assert f"{SHARED}: 16 IDs stay" in played.text
    assert "+ nvidia.com/gpu.count=8" in played.text
    assert "nvidia.com/gpu.count" not in node.labels
    assert "is watching" not in node.vm.output("journalctl --unit gpunode")
    pod.assert_unharmed()
