"""The drain and the node lock as kubelet, under the Node authorizer and NodeRestriction."""

import os
import subprocess

import pytest

from gpunode.config.settings import NodeConfig
from gpunode.k8s.api import ApiError, node_path
from gpunode.k8s.drain import drain
from gpunode.k8s.kubelet_api import KubeletApi
from gpunode.k8s.node_lock import NodeLock
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from helpers.fleet import BUDGETS, DAEMONSETS, PODS, budget

TAINT = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


@pytest.fixture
def lock(node, fleet):
    node.join().register()
    return NodeLock(KubeletApi(Root(node.root), NodeConfig()), node.name, "repair", os.getpid())


def add_exhausted_budget(fleet, app):
    """Creates a budget with the status that the disruption controller would give it."""
    fleet.cluster.request("POST", BUDGETS, budget(app))
    counts = {"currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1, "disruptionsAllowed": 0}
    status = {"observedGeneration": 1, **counts}
    fleet.cluster.request("PATCH", f"{BUDGETS}/{app}/status", {"status": status})


def test_kubelet_locks_drains_and_uncordons_its_own_node(fleet, lock):
    neighbour = fleet.add_node()
    fleet.add_pod("trainer", lock.node)
    fleet.add_pod("web", neighbour)

    assert not lock.acquire()
    changes = drain(lock, (), force=False, timeout=30)

    assert changes.actions == [f"cordon {lock.node}", "evict default/trainer"]
    assert (fleet.pods(lock.node), [*fleet.pods(neighbour)]) == ({}, ["web"])
    assert fleet.annotations(lock.node)["gpunode/cordoned-by"] == "repair"
    assert lock.release().actions == [f"uncordon {lock.node}"]
    assert (fleet.is_cordoned(lock.node), fleet.annotations(lock.node)) == (False, {})


def test_a_budget_blocks_kubelets_drain_and_only_the_refusal_can_name_it(fleet, lock):
    fleet.add_pod("trainer", lock.node)
    add_exhausted_budget(fleet, "trainer")
    lock.acquire()

    assert drain(lock.as_dry_run(), (), force=False, timeout=0).warnings == []
    with pytest.raises(GpunodeError, match=r"default/trainer stays: .*429.*budget trainer needs"):
        drain(lock, (), force=False, timeout=0)

    assert [*fleet.pods(lock.node)] == ["trainer"]


def test_a_rollout_and_the_host_exclude_each_other_and_keep_each_others_cordon(fleet, lock):
    with subprocess.Popen(["sleep", "300"]) as playbook:
        try:
            fleet.steps(lock.node, "claim", "cordon", pid=playbook.pid)
            with pytest.raises(GpunodeError, match="locked by the rollout upgrade"):
                lock.acquire()
            fleet.step("finish", lock.node, "--failure=it broke", pid=playbook.pid)

            lock.acquire()
            assert (
                "by the rollout repair" in fleet.step("claim", lock.node, pid=playbook.pid).errors
            )
        finally:
            playbook.kill()
    lock.cordon()

    assert lock.release().notes == [f"{lock.node} stays cordoned, for upgrade."]


def test_kubelet_leaves_an_administrators_cordon_although_it_could_lift_it(fleet, lock):
    fleet.cordon_by_hand(lock.node)

    lock.acquire()
    lock.cordon()
    lock.release()

    assert fleet.is_cordoned(lock.node)


def test_an_edit_is_repeated_when_a_controller_taints_the_node_meanwhile(fleet, lock):
    def annotate(node):
        if "taints" not in node["spec"] or TAINT not in node["spec"]["taints"]:
            fleet.cluster.request("PATCH", f"nodes/{lock.node}", {"spec": {"taints": [TAINT]}})
        node["metadata"]["annotations"] = {"gpunode/test": "written"}

    assert lock.api.edit(node_path(lock.node), annotate)
    assert fleet.annotations(lock.node) == {"gpunode/test": "written"}


def test_what_kubelet_may_not_do_is_refused_with_the_servers_reason(fleet, lock):
    api, neighbour = lock.api, fleet.add_node()
    fleet.add_pod("web", neighbour)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "web"}}
    attempts = [
        NodeLock(api, neighbour, "repair", os.getpid()).acquire,
        lambda: api.items("/api/v1/nodes"),
        lambda: api.items(BUDGETS),
        lambda: api.items(DAEMONSETS),
        lambda: api.pods_on(neighbour),
        lambda: api.create(f"/api/v1/{PODS}/web/eviction", eviction),
        lambda: api.edit(node_path(lock.node), lambda node: node["spec"].update(taints=[TAINT])),
    ]

    for attempt in attempts:
        with pytest.raises(ApiError, match="answered 403") as refusal:
            attempt()
        assert refusal.value.reason == "Forbidden"


def test_a_server_that_kubelet_does_not_trust_is_an_error_with_no_reason(node, lock):
    node.join(server=node.cluster.url.replace("127.0.0.1", "localhost"))

    with pytest.raises(ApiError, match="no usable answer from https://localhost") as failure:
        lock.acquire()

    assert failure.value.reason is None
