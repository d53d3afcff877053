"""Switching the old GPU stack off and on, against the real API server and controllers."""

import os
import re

import pytest

from gpunode.fleet.rollout import Rollout, Run
from helpers.controllers import control_plane  # noqa: F401 (it replaces the shared fixture)
from helpers.fleet import (
    DAEMONSETS,
    daemonset,
    owned_by,
    pod_spec,
)
from lab.support import LabError, wait_for

OPERANDS = ("device-plugin", "dcgm-exporter", "operator-validator", "container-toolkit")
DEVICE_CONFIGS = "/apis/amd.com/v1alpha1/namespaces/default/deviceconfigs"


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
