"""The playbooks' steps on the controller, against the real API server and controllers."""

import json
import re
import subprocess
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from gpunode.cli.main import gpunode
from gpunode.doctor.daemonsets import parse_daemonsets
from gpunode.k8s.node_lock import LOCK
from helpers.controllers import control_plane  # noqa: F401 (it replaces the shared fixture)
from helpers.fleet import (
    BUDGETS,
    DAEMONSETS,
    budget,
    daemonset,
    pod_spec,
    write_rollout,
)
from lab.support import wait_for

REPLICA_SETS = "/apis/apps/v1/namespaces/default/replicasets"


def test_a_live_run_locks_only_its_own_node_and_a_dead_runs_lock_is_taken_over(fleet):
    node, other = fleet.add_node(), fleet.add_node()
    with subprocess.Popen(["sleep", "300"]) as first:
        try:
            fleet.steps(node, "claim", "cordon", pid=first.pid)
            assert (
                f"locked by the rollout upgrade (pid {first.pid}"
                in fleet.step("claim", node).errors
            )
            assert "has lost its lock" in fleet.step("finish", node).errors
            assert fleet.step("claim", other).code == 0
        finally:
            first.kill()
    assert "has not finished" in fleet.annotations(node)["gpunode/unfinished-upgrade"]

    fleet.steps(node, "claim", "cordon", "finish")

    assert (fleet.is_cordoned(node), fleet.annotations(node)) == (False, {})


@pytest.mark.parametrize(
    ("until", "options", "code"), [(2**32, [], 2), (2**32, ["--break-lock"], 0), (1, [], 0)]
)
def test_another_controllers_lock_holds_until_its_lease_ends(fleet, until, options, code):
    node = fleet.add_node()
    owner = {"job": "mig", "controller": "far", "place": "far", "pid": 2**22 + 1, "until": until}
    fleet.cluster.request(
        "PATCH", f"nodes/{node}", {"metadata": {"annotations": {LOCK: json.dumps(owner)}}}
    )

    assert fleet.step("claim", node, *options).code == code


def test_only_the_rollouts_own_cordon_is_undone(fleet):
    before, since, of_another_job = (fleet.add_node() for _ in range(3))
    fleet.cordon_by_hand(before)
    for node, job in ((since, "upgrade"), (of_another_job, "mig")):
        fleet.steps(node, "claim", "cordon", job=job)
        fleet.step("finish", node, "--failure=it\n  broke", job=job)
        assert fleet.annotations(node)[f"gpunode/unfinished-{job}"] == "it broke"
        assert fleet.is_cordoned(node)
    fleet.cordon_by_hand(since, None)
    fleet.cordon_by_hand(since)

    for node in (before, since, of_another_job):
        fleet.steps(node, "claim", "cordon", "finish")
        assert fleet.is_cordoned(node)


def test_a_cordon_stays_until_every_rollout_that_failed_has_succeeded(fleet):
    node = fleet.add_node()
    for job in ("mig", "upgrade"):
        assert not fleet.steps(node, "claim", "cordon", job=job)[0]["is_resumed"]
        fleet.step("finish", node, "--failure=it broke", job=job)

    for job, is_cordoned in (("mig", True), ("upgrade", False)):
        assert fleet.steps(node, "claim", "finish", job=job)[0]["is_resumed"]
        assert fleet.is_cordoned(node) == is_cordoned


def test_a_drain_waits_for_a_budget_and_names_it(fleet):
    node = fleet.add_node()
    fleet.cluster.request("POST", DAEMONSETS, daemonset("logs", pod_spec()))
    fleet.add_pod("web", node, volumes=[{"name": "shm", "emptyDir": {"medium": "Memory"}}])
    fleet.add_pod("trainer", node)
    fleet.cluster.request("POST", BUDGETS, budget("trainer"))
    wait_for(
        "the budget",
        lambda: fleet.cluster.get(f"{BUDGETS}/trainer")["status"].get("observedGeneration"),
        60,
    )
    pods = fleet.wait_for_pods(node, ["logs", "web", "trainer"])

    preview = fleet.step("drain", node, "--dry-run").report
    assert preview["warnings"] == ["default/trainer would wait for the budget default/trainer."]
    assert (fleet.pods(node), fleet.is_cordoned(node), fleet.annotations(node)) == (pods, False, {})

    fleet.steps(node, "claim")
    blocked = fleet.step("drain", node, "--timeout=1")
    assert blocked.errors.endswith("1 s: default/trainer waits for the budget default/trainer\n")

    fleet.cluster.request("DELETE", BUDGETS)
    assert fleet.step("drain", node).code == 0
    assert (fleet.pods(node), fleet.is_cordoned(node)) == ({"logs": pods["logs"]}, True)


def test_what_a_drain_would_lose_is_refused_before_the_cordon(fleet):
    node = fleet.add_node()
    fleet.add_pod("bare", node, has_controller=False)
    fleet.add_pod("cache", node, volumes=[{"name": "scratch", "emptyDir": {}}])
    fleet.steps(node, "claim")

    refusal = fleet.step("drain", node).errors

    assert re.search("default/bare has no controller.*default/cache has data", refusal)
    assert not fleet.is_cordoned(node)
    assert fleet.step("drain", node, "--force", "--pod=default/bare").code == 0
    assert [*fleet.pods(node)] == ["cache"]


@pytest.fixture
def pinned(fleet, monkeypatch):
    """Starts a ReplicaSet whose pod returns to its node at once, and returns that node."""

    def start(**spec):
        node = fleet.add_node()
        body = daemonset("pinned", pod_spec(nodeName=node, **spec))
        fleet.cluster.request("POST", REPLICA_SETS, body)
        fleet.wait_for_pods(node, ["pinned"])
        fleet.steps(node, "claim")
        # Each round of the drain waits for the controller, however busy this machine is.
        clock = SimpleNamespace(
            monotonic=time.monotonic, sleep=lambda _: fleet.wait_for_pods(node, ["pinned"])
        )
        monkeypatch.setattr("gpunode.k8s.api.time", clock)
        return node

    yield start
    fleet.cluster.request("DELETE", REPLICA_SETS)


def test_a_drain_leaves_a_pod_without_a_gpu_that_comes_back_to_the_cordoned_node(fleet, pinned):
    node = pinned()
    before = fleet.pods(node)

    report = fleet.step("drain", node, "--timeout=20").report

    assert [action.split()[0] for action in report["actions"]] == ["cordon", "evict"]
    assert fleet.pods(node)["pinned"] != before["pinned"]
    assert "came after the cordon, as it tolerates every taint" in report["notes"][0]


@pytest.mark.parametrize(
    ("resource", "tolerations", "cause"),
    [
        ("nvidia.com/gpu", [{"operator": "Exists"}], "tolerates every taint"),
        ("example.org/own-pool", [], "sets nodeName"),
    ],
)
def test_a_drain_gives_up_on_a_gpu_pod_that_keeps_coming_back_and_says_why(
    fleet, pinned, resource, tolerations, cause
):
    container = {"name": "main", "image": "none", "resources": {"limits": {resource: "1"}}}
    node = pinned(containers=[container], tolerations=tolerations)

    errors = fleet.step("drain", node, "--timeout=60").errors

    assert re.search(f"ReplicaSet default/pinned keeps putting back.*{cause}", errors), errors
    assert fleet.is_cordoned(node)


def test_the_doctor_gets_where_each_daemonset_runs_and_none_of_its_settings(fleet):
    spec = pod_spec("lab.invalid/nvidia/k8s-device-plugin", nodeSelector={"gpu": "yes"})
    spec["containers"][0]["env"] = [{"name": "TOKEN", "value": "secret"}]
    fleet.cluster.request("POST", DAEMONSETS, daemonset("plugin", spec))
    access = ["--kubectl", fleet.kubectl, "--kubeconfig", fleet.kubeconfig]

    printed = CliRunner().invoke(gpunode, ["fleet", "daemonsets", *access]).stdout

    assert "secret" not in printed
    assert parse_daemonsets(json.loads(printed)) == parse_daemonsets(fleet.cluster.get(DAEMONSETS))


ROLE_TASKS = """
- gpunode_rollout: {step: prepare, run: "{{ gpunode_fleet_run }}"}
- ansible.builtin.fail: {msg: it broke}
  when: breaks
- ansible.builtin.debug: {msg: "done with {{ inventory_hostname }}"}
"""


@pytest.mark.tooling
@pytest.mark.parametrize(
    ("breaking", "failure_budget", "done"),
    [([0], 5, []), ([1], 0, [0]), ([1, 3], 1, [0, 2])],
    ids=["the canary", "no budget", "a budget of one"],
)
def test_a_rollout_stops_at_its_failure_budget(fleet, tmp_path, breaking, failure_budget, done):
    """The job changes nothing on this machine, and its hosts have a scratch root with no agent."""
    nodes = [fleet.add_node() for _ in range(5)]
    variables = {
        "gpunode_fleet_rollout": {
            "name": "shadow",
            "role": str(write_rollout(tmp_path, ROLE_TASKS)),
        },
        "gpunode_fleet_failure_budget": failure_budget,
    }
    hosts = {name: variables | {"breaks": at in breaking} for at, name in enumerate(nodes)}

    played = fleet.roll_out(tmp_path, tmp_path, hosts)

    assert played.returncode == 2, played.stdout + played.stderr
    assert re.findall(r"done with ([\w-]+)", played.stdout) == [nodes[at] for at in done], (
        played.stdout
    )
    failed = (True, {"gpunode/cordoned-by": "shadow", "gpunode/unfinished-shadow": "it broke"})
    assert [(fleet.is_cordoned(name), fleet.annotations(name)) for name in nodes] == [
        failed if at in breaking else (False, {}) for at in range(5)
    ]
