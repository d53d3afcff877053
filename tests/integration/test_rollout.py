"""A rollout's steps, with the real API server and a real agent."""

import json
import os

import pytest

from gpunode.fleet.rollout import Rollout, Run
from gpunode.util.errors import GpunodeError
from helpers.fleet import write_rollout

OUR_REASON = "a driver upgrade"


class Harness:
    """One node with a pod and an agent. `log` has the lines said and the host's commands."""

    def __init__(self, fleet, agent):
        self.fleet, self.agent, self.node, self.log = fleet, agent, fleet.add_node(), []
        fleet.add_pod("trainer", self.node)
        agent.start()
        agent.wait_for("healthy GPUs", lambda status: all(gpu["healthy"] for gpu in status["gpus"]))

    def begin(self, job, dry_run=False):
        run = Run(job, self.node, self.fleet.kubectl, self.fleet.kubeconfig, 20, False)
        rollout = Rollout(run, os.getpid(), self.on_host, self.log.append, dry_run)
        rollout.begin()
        return rollout

    def on_host(self, arguments):
        self.log.append(" ".join(["gpunode", *arguments]))
        done = self.agent.cli(*arguments, "--json")
        if not done.stdout:
            raise GpunodeError(done.stderr)
        return json.loads(done.stdout)

    @property
    def pause_reason(self):
        return (self.agent.status()["maintenance"] or {}).get("reason")

    @property
    def state(self):
        return self.fleet.is_cordoned(self.node), self.fleet.annotations(self.node)


@pytest.fixture
def harness(fleet, agent):
    return Harness(fleet, agent)


def verify(rollout, timeout=60):
    return rollout.verify(expected_gpus=1, timeout=timeout, check_cluster=False)


def test_a_driver_upgrade_drains_then_pauses_and_uncordons_only_once_verified(harness):
    rollout = harness.begin("upgrade-driver")

    rollout.prepare(evict_all=True)

    assert (harness.state[0], harness.fleet.pods(harness.node)) == (True, {})
    assert harness.pause_reason == OUR_REASON
    starts = ["Would evict", "Done: evict", "gpunode pause", "gpunode driver wait-idle"]
    assert [start for line in harness.log for start in starts if line.startswith(start)] == starts

    rollout.resume()
    assert all(gpu["healthy"] for gpu in verify(rollout)["status"]["gpus"])
    assert harness.state[0]

    rollout.finish()
    assert (harness.state, harness.pause_reason) == ((False, {}), None)


def test_a_failure_ends_our_pause_and_leaves_the_cordon_with_its_reason(harness):
    rollout = harness.begin("upgrade-driver")
    rollout.prepare(evict_all=True)

    rollout.fail("the build\n  broke")

    annotations = {
        "gpunode/cordoned-by": "upgrade-driver",
        "gpunode/unfinished-upgrade-driver": "the build broke",
    }
    assert (harness.state, harness.pause_reason) == ((True, annotations), None)


def test_the_reason_reaches_the_node_when_the_host_cannot_be_reached(harness):
    def unreachable(*_arguments):
        raise ConnectionError

    rollout = harness.begin("upgrade-driver")
    rollout.prepare()
    harness.agent.cli = unreachable

    with pytest.raises(ConnectionError):
        rollout.fail("it did not come back")

    assert harness.state[1]["gpunode/unfinished-upgrade-driver"] == "it did not come back"


def test_someone_elses_pause_is_neither_replaced_nor_ended(harness):
    rollout = harness.begin("upgrade-driver")
    harness.agent.ask("pause", seconds=600, reason="new thermal paste")

    rollout.prepare(evict_all=True)
    rollout.resume()
    rollout.fail("it broke")

    assert harness.pause_reason == "new thermal paste"


def test_the_next_run_ends_the_pause_and_the_cordon_of_a_killed_one(harness):
    harness.begin("upgrade-driver").prepare(evict_all=True)

    rollout = harness.begin("upgrade-driver")
    rollout.resume()
    verify(rollout)
    rollout.finish()

    assert (harness.state, harness.pause_reason) == ((False, {}), None)


def test_a_gpu_that_a_killed_run_has_lost_fails_the_next_run(harness):
    harness.begin("mig").prepare(evict=["default/another"])
    assert ([*harness.fleet.pods(harness.node)], harness.pause_reason) == (["trainer"], None)
    harness.agent.ask("quarantine", gpus=["3"], reason="lost during the rollout")

    with pytest.raises(GpunodeError, match=r"(?s)GPUs \(8 or more\).*7 healthy here"):
        verify(harness.begin("mig"), timeout=0)


def test_an_upgrade_of_the_agent_fails_if_a_lasting_fault_is_forgotten(harness):
    harness.agent.ask("quarantine", gpus=["3"], reason="slow")
    harness.agent.wait_for("the quarantine", lambda status: not status["gpus"][3]["healthy"])
    rollout = harness.begin("upgrade")
    verify(rollout)
    harness.agent.ask("release", gpus=["3"], reason="as if the new version had lost it")

    with pytest.raises(GpunodeError, match=r"no longer has gpu\.quarantined on GPU-"):
        verify(rollout)


def test_a_dry_run_says_what_it_would_do_and_changes_nothing(harness):
    rollout = harness.begin("upgrade-driver", dry_run=True)

    rollout.prepare(evict_all=True)
    rollout.resume()
    verify(rollout)
    rollout.finish()

    assert harness.log == [
        "gpunode node baseline --job=upgrade-driver --dry-run",
        f"Would cordon {harness.node}",
        "Would evict default/trainer",
    ]
    assert (harness.state, [*harness.fleet.pods(harness.node)]) == ((False, {}), ["trainer"])
    assert rollout.changed


ROLE_TASKS = """
- gpunode_rollout: {step: prepare, run: "{{ gpunode_fleet_run }}", evict_all: true}
- ansible.builtin.debug: {msg: "acting on {{ gpunode_fleet_run.status.summary }}"}
"""


@pytest.mark.tooling
def test_the_playbook_takes_every_step_around_a_change(harness, tmp_path):
    """The role changes nothing, and the host is the agent's scratch root."""
    harness.agent.ask("quarantine", gpus=["3"], reason="{{ 6 * 7 }}")
    harness.agent.wait_for("the quarantine", lambda status: not status["gpus"][3]["healthy"])
    variables = {
        "gpunode_fleet_rollout": {
            "name": "upgrade-driver",
            "role": str(write_rollout(tmp_path, ROLE_TASKS)),
        },
        "gpunode_verify_cluster": False,
        "gpunode_verify_runtime_class": "rollout",
    }

    played = harness.fleet.roll_out(tmp_path, harness.agent.root, {harness.node: variables})

    assert played.returncode == 0, played.stdout + played.stderr
    said = ["Done: evict", "Done: withdraw", "acting on", "{{ 6 * 7 }}", "Done: uncordon"]
    positions = [played.stdout.find(text) for text in said]
    assert [-1, *positions] == sorted({-1, *positions}), played.stdout
    assert (harness.state, harness.pause_reason) == ((False, {}), None)
    runtime_class = harness.fleet.cluster.get("/apis/node.k8s.io/v1/runtimeclasses/rollout")
    assert runtime_class["handler"] == "rollout"


@pytest.mark.tooling
def test_a_mig_file_that_changes_after_the_plan_is_not_applied(fleet, agent, kubelet, tmp_path):
    kubelet.start()
    agent.start(simulate="a100-halves", mig_strategy="mixed").wait_until_ok()
    devices_before = [gpu["slices"] for gpu in agent.status()["gpus"]]
    layouts, kubectl = tmp_path / "layouts.yaml", tmp_path / "kubectl"
    layouts.write_text("version: v1\nmig-configs: {whole: [{devices: all, mig-enabled: false}]}\n")
    # The cordon comes between the plan and the change, and so does this edit.
    kubectl.write_text(f'#!/bin/sh\necho "#" >>{layouts}\nexec {fleet.kubectl} "$@"\n')
    kubectl.chmod(0o755)
    variables = {
        "gpunode_fleet_rollout": {"name": "mig", "role": "gpunode_mig"},
        "gpunode_mig_file": str(layouts),
        "gpunode_common_kubectl": str(kubectl),
    }

    played = fleet.roll_out(tmp_path, agent.root, {fleet.add_node(): variables})

    assert played.returncode != 0
    assert "has changed since the plan was made" in played.stdout, played.stdout
    assert [gpu["slices"] for gpu in agent.status()["gpus"]] == devices_before


def test_a_name_that_no_node_can_have_never_reaches_the_api_server():
    run = Run("upgrade", "../namespaces/default", "no-kubectl", "no-kubeconfig", 1, False)

    with pytest.raises(GpunodeError, match="is not a Node's name"):
        Rollout(run, os.getpid(), on_host=print, say=print, dry_run=False)
