"""The playbooks' steps on the controller, against the real API server and controllers."""

import json
import os
import re
import subprocess
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from gpunode.cli.main import gpunode
from gpunode.doctor.daemonsets import parse_daemonsets
from gpunode.fleet.rollout import Rollout, Run
from gpunode.k8s.node_lock import LOCK
from helpers.fleet import (
    BUDGETS,
    DAEMONSETS,
    budget,
    daemonset,
    owned_by,
    pod_spec,
    write_rollout,
)
from helpers.node import running_cluster
from lab.support import LabError, wait_for

OPERANDS = ("device-plugin", "dcgm-exporter", "operator-validator", "container-toolkit")
REPLICA_SETS = "/apis/apps/v1/namespaces/default/replicasets"
DEVICE_CONFIGS = "/apis/amd.com/v1alpha1/namespaces/default/deviceconfigs"


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    """A cluster for this file alone, because controllers would act on the other tests' objects."""
    with running_cluster(tmp_path_factory.mktemp("cluster")) as (cluster, authority):
        cluster.start_controllers()
        yield cluster, authority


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


def test_only_the_jobs_own_cordon_is_undone(fleet):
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


def test_a_cordon_stays_until_every_job_that_failed_has_succeeded(fleet):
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


def under_operator(fleet, *roles):
    labels = {f"nvidia.com/gpu.deploy.{role}": "true" for role in roles}
    for key, role in zip(labels, roles, strict=True):
        fleet.cluster.request(
            "POST", DAEMONSETS, daemonset(role, pod_spec(nodeSelector={key: "true"}))
        )
    node = fleet.add_node(labels)
    return node, labels, fleet.wait_for_pods(node, roles)


def test_gpu_operators_operands_are_switched_off_with_the_validator_last_and_on_again(fleet):
    node, labels, pods = under_operator(fleet, *OPERANDS)
    [plugin] = fleet.cluster.get("namespaces/default/pods?labelSelector=app=device-plugin")["items"]
    path = f"namespaces/default/pods/{plugin['metadata']['name']}"
    fleet.cluster.request("PATCH", path, {"metadata": {"finalizers": ["lab.invalid/slow"]}})
    fleet.steps(node, "claim")

    assert "still has default/device-plugin" in fleet.step("switch-off", node, "--timeout=5").errors
    assert fleet.pods(node)["operator-validator"] == pods["operator-validator"]

    fleet.cluster.request("PATCH", path, {"metadata": {"finalizers": None}})
    [report] = fleet.steps(node, "switch-off")
    assert "toolkit runs in a pod" in report["notes"][0]
    assert fleet.pods(node) == {"container-toolkit": pods["container-toolkit"]}
    assert fleet.node(node)["metadata"]["labels"]["nvidia.com/gpu.deploy.mig-manager"] == "false"
    assert not fleet.step("switch-off", node).report["changed"]

    fleet.steps(node, "switch-on", "finish")
    fleet.wait_for_pods(node, OPERANDS)
    assert (fleet.node(node)["metadata"]["labels"], fleet.annotations(node)) == (labels, {})


def test_a_rollout_previews_the_switch_off_and_then_switches_off_and_on_again(fleet):
    node, labels, pods = under_operator(fleet, *OPERANDS)
    lines = []
    run = Run("migration", node, fleet.kubectl, fleet.kubeconfig, 20, False)
    rollout = Rollout(
        run, os.getpid(), lambda _: {"status": {}, "baseline": {}}, lines.append, False
    )
    rollout.begin()

    assert rollout.switch_off(timeout=60, preview=True)["has_changes"]
    assert (rollout.changed, fleet.pods(node), lines[0].split()[0]) == (False, pods, "Would")

    assert rollout.switch_off(timeout=60)["has_changes"]
    assert (rollout.changed, list(fleet.pods(node))) == (True, ["container-toolkit"])

    assert rollout.switch_on()["has_changes"]
    fleet.wait_for_pods(node, OPERANDS)
    assert fleet.node(node)["metadata"]["labels"] == labels


def test_a_driver_container_is_refused_with_what_to_do_instead(fleet):
    node, labels, _ = under_operator(fleet, "driver", "device-plugin")
    fleet.steps(node, "claim")

    assert re.search("every job would end.*must be drained", fleet.step("switch-off", node).errors)
    assert fleet.node(node)["metadata"]["labels"] == labels


@pytest.mark.parametrize("image", ["rocm/k8s-gpu-dra-driver", "nvidia/k8s-dra-driver-gpu"])
def test_a_dra_driver_is_refused(fleet, image):
    fleet.cluster.request("POST", DAEMONSETS, daemonset("plugin", pod_spec(image)))
    fleet.wait_for_pods(node := fleet.add_node(), ["plugin"])

    assert "through DRA claims" in fleet.step("switch-off", node, "--dry-run").errors


def test_there_is_no_way_back_to_a_plugin_that_was_uninstalled(fleet):
    node, _, _ = under_operator(fleet, "device-plugin")
    assert not fleet.steps(node, "claim", "switch-off")[1]["was_off"]
    assert fleet.step("switch-off", node, "--dry-run").report["was_off"]
    fleet.cluster.request("DELETE", DAEMONSETS)

    assert "no plugin to go back to" in fleet.step("switch-on", node, "--dry-run").errors


@pytest.mark.parametrize(
    ("image", "affinity"),
    [
        ("rocm/k8s-device-plugin", None),
        (
            "lab.invalid/nvidia/k8s-device-plugin:v1",
            [
                {"matchExpressions": [{"key": key, "operator": "Exists"}]}
                for key in ("gpu", "other")
            ],
        ),
    ],
)
def test_a_plain_daemonset_leaves_one_node_and_restarts_on_no_other(fleet, image, affinity):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": affinity}}
    spec = pod_spec(image, **({"affinity": {"nodeAffinity": required}} if affinity else {}))
    original = fleet.cluster.request("POST", DAEMONSETS, daemonset("plugin", spec))["spec"]
    first, second = (fleet.add_node({"gpu": "yes"}) for _ in range(2))
    pods = [fleet.wait_for_pods(node, ["plugin"]) for node in (first, second)]

    fleet.steps(first, "claim", "switch-off")
    assert [fleet.pods(first), fleet.pods(second)] == [{}, pods[1]]

    fleet.steps(second, "claim", "switch-off")
    fleet.steps(first, "switch-on")
    fleet.wait_for_pods(first, ["plugin"])
    assert fleet.pods(second) == {}
    fleet.steps(second, "switch-on")
    assert fleet.cluster.get(f"{DAEMONSETS}/plugin")["spec"] == original


def add_device_config(fleet, spec):
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {
        "name": "v1alpha1",
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": schema},
    }
    names = {"plural": "deviceconfigs", "kind": "DeviceConfig"}
    definition = {"group": "amd.com", "scope": "Namespaced", "names": names, "versions": [version]}
    fleet.cluster.request(
        "POST",
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        {"metadata": {"name": "deviceconfigs.amd.com"}, "spec": definition},
    )
    config = {
        "apiVersion": "amd.com/v1alpha1",
        "kind": "DeviceConfig",
        "metadata": {"name": "gpus"},
    }

    def create():
        try:
            return fleet.cluster.request("POST", DEVICE_CONFIGS, config | {"spec": spec})
        except LabError:
            return None

    return owned_by(
        "DeviceConfig",
        "gpus",
        wait_for("the kind", create)["metadata"]["uid"],
        config["apiVersion"],
    )


def test_amds_operator_is_switched_off_through_its_selectors(fleet):
    def spec():
        return fleet.cluster.get(f"{DEVICE_CONFIGS}/gpus")["spec"]

    selector = {"feature.node.kubernetes.io/amd-gpu": "true"}
    original = {
        "selector": selector,
        "metricsExporter": {"selector": selector},
        "driver": {"enable": True},
    }
    owner = add_device_config(fleet, original)
    fleet.cluster.request(
        "POST",
        DAEMONSETS,
        daemonset("gpus-device-plugin", pod_spec(nodeSelector=selector), **owner),
    )
    node, other = fleet.add_node(selector), fleet.add_node(selector)
    fleet.wait_for_pods(node, ["gpus-device-plugin"])
    fleet.steps(node, "claim")
    assert "would unload its driver" in fleet.step("switch-off", node).errors
    fleet.cluster.request(
        "PATCH", f"{DEVICE_CONFIGS}/gpus", {"spec": {"driver": {"enable": False}}}
    )

    assert "still has" in fleet.step("switch-off", node, "--timeout=0").errors
    # This is what AMD's operator does when it sees the new selector.
    template = {"spec": {"nodeSelector": spec()["selector"]}}
    fleet.cluster.request(
        "PATCH", f"{DAEMONSETS}/gpus-device-plugin", {"spec": {"template": template}}
    )
    fleet.steps(node, "switch-off")

    assert fleet.pods(node) == {}
    fleet.wait_for_pods(other, ["gpus-device-plugin"])
    assert spec()["metricsExporter"]["selector"] == selector | {"gpunode/amd-operator": "true"}
    fleet.steps(node, "switch-on")
    fleet.wait_for_pods(node, ["gpus-device-plugin"])
    assert spec() == original | {"driver": {"enable": False}}


JOB = """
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
        "gpunode_fleet_rollout": {"name": "shadow", "role": str(write_rollout(tmp_path, JOB))},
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
