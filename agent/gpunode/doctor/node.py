"""Checks this host's Node object against the agent's state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpunode.config.settings import NodeConfig
from gpunode.doctor import daemonsets
from gpunode.doctor.daemonsets import DaemonSet
from gpunode.k8s.selectors import Labels
from gpunode.model import Fact, Problem, Severity, Stage, problem_ids
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.interface import LabelContext, Vendor

UNSCHEDULED = "The scheduler reads the Node, so GPU pods stay Pending."


def examine(
    root: Root,
    config: NodeConfig,
    vendors: Sequence[Vendor],
    installed: Sequence[DaemonSet] | None,
    ask: Callable[[str], Any],
    timeout: float,
) -> Iterator[Fact | Problem]:
    """Checks the Node's state, resources and labels, and the `installed` DaemonSets if given."""
    # The API client is slow to import, and a passive run does not need it.
    from gpunode.k8s.client import NodeError, open_node
    from gpunode.node.labels import owned_labels

    agent_labels = ask("labels")
    foreign_labels: Labels = {}
    try:
        if config.enabled:
            with open_node(root, config, timeout) as api:
                node = api.get()
                labels, owned = node["metadata"].get("labels", {}), owned_labels(node["metadata"])
                foreign_labels = {key: value for key, value in labels.items() if key not in owned}
                yield from _examine_state(node)
                if not (status := ask("status")) or not status.get("shadow"):
                    yield from _compare_with_agent(node, status, agent_labels or {})
    except NodeError as error:
        severity = Severity.FAULT if error.id == problem_ids.NODE_NOT_FOUND else Severity.UNCHECKED
        why = "Kubelet uses the same credentials and route to report the GPUs."
        yield Problem(error.id, severity, str(error), error.fix, why=why, found_at=Stage.NODE)

    if installed is not None:
        yield Fact(Stage.NODE, "DaemonSets were checked")
        with_ours = {
            **foreign_labels,
            **(_labels_from_bus(vendors) if agent_labels is None else agent_labels),
        }
        yield from daemonsets.examine(
            installed, foreign_labels, _with_operators(vendors, with_ours)
        )


def _examine_state(node: Any) -> Iterator[Fact | Problem]:
    name = node["metadata"]["name"]
    conditions = {
        condition["type"]: condition for condition in node["status"].get("conditions", ())
    }
    ready = conditions.get("Ready", {})
    if ready.get("status") == "True":
        yield Fact(Stage.NODE, f"Ready, {node['status']['nodeInfo']['kubeletVersion']}")
    else:
        seen = f"Node {name} is not Ready: {ready.get('message', 'kubelet has not reported')}"
        fix = f"kubectl describe node {name}"
        yield Problem(problem_ids.NODE_NOT_READY, Severity.FAULT, seen, fix, why=UNSCHEDULED)
    if node.get("spec", {}).get("unschedulable"):
        seen, fix = f"Node {name} is cordoned", f"kubectl uncordon {name}  # if it was you"
        yield Problem(problem_ids.NODE_CORDONED, Severity.NOTE, seen, fix, why=UNSCHEDULED)


def _compare_with_agent(node: Any, status: Any, wanted: Labels) -> Iterator[Fact | Problem]:
    from gpunode.k8s.client import allocatable

    for resource in status["resources"] if status else ():
        name, healthy = resource["name"], resource["healthy"]
        count = allocatable(node, name)
        yield Fact(Stage.NODE, f"{name}: {count} allocatable")
        if count != healthy:
            yield Problem(
                problem_ids.NODE_COUNT_DIFFERS,
                Severity.WARNING if count else Severity.FAULT,
                seen=(
                    f"the Node has {count} of {name} allocatable, "
                    f"and the agent has {healthy} healthy"
                ),
                fix="journalctl -u gpunode -u kubelet --since -5min",
                why="The scheduler uses the Node's count, which should follow within 10 s.",
            )
    labels = node["metadata"].get("labels", {})
    if stale := [key for key, value in wanted.items() if labels.get(key) != value]:
        yield Problem(
            problem_ids.NODE_LABELS_DIFFER,
            Severity.WARNING,
            seen=f"the Node lacks, or has other values for, {listed(stale, 3)}",
            fix="gpunode status",
            why="Pods that select by these labels go elsewhere. Another labeller may be running.",
        )


def _labels_from_bus(vendors: Sequence[Vendor]) -> Labels:
    """Returns the labels that need no driver, for when there is no agent to ask."""
    labels: dict[str, str] = {}
    for vendor in vendors:
        on_bus = replace(vendor.source.empty_inventory, pci_devices=vendor.source.pci_gpus() or ())
        labels |= vendor.labeller.labels(on_bus, LabelContext())
    return labels


def _with_operators(vendors: Sequence[Vendor], labels: Mapping[str, str]) -> Labels:
    """Returns the labels together with those that the vendors' operators would add."""
    for vendor in vendors:
        if vendor.operator_labels:
            labels = {**labels, **vendor.operator_labels(labels)}
    return labels
