"""Finds the GPU DaemonSets that select this node, or will once it has gpunode's labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpunode.k8s.selectors import Labels, Requirement
from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.errors import GpunodeError
from gpunode.vendors.operators.daemonsets import GPU_STACK


@dataclass(frozen=True)
class DaemonSet:
    """What the doctor needs to know about a DaemonSet."""

    namespace: str
    name: str
    images: Sequence[str]
    # It runs on a node that meets all the requirements of any one alternative.
    alternatives: Sequence[Sequence[Requirement]]

    def selects(self, labels: Labels) -> bool:
        return any(all(rule.is_met_by(labels) for rule in rules) for rules in self.alternatives)


def parse_daemonsets(listing: Any) -> list[DaemonSet]:
    """Parses the output of `kubectl get daemonsets -o json`, which is a list or one DaemonSet."""
    try:
        return [_parse(item) for item in listing.get("items", [listing])]
    except (AttributeError, KeyError, TypeError):
        raise GpunodeError("not what `kubectl get daemonsets -A -o json` prints") from None


def examine(
    daemonsets: Sequence[DaemonSet], without_ours: Labels, with_ours: Labels
) -> Iterator[Problem]:
    """Yields a warning for each GPU DaemonSet that selects a Node with gpunode's labels.

    `without_ours` and `with_ours` are the Node's labels before and after gpunode adds its own.
    """
    for daemonset in daemonsets:
        is_gpu_stack = any(map(GPU_STACK.search, (daemonset.name, *daemonset.images)))
        if is_gpu_stack and daemonset.selects(with_ours):
            cause = "would select this node once gpunode labels it"
            if daemonset.selects(without_ours):
                cause = "selects this node"
            yield Problem(
                problem_ids.NODE_GPU_DAEMONSET,
                Severity.WARNING,
                seen=f"the DaemonSet {daemonset.namespace}/{daemonset.name} {cause}",
                fix="ansible-playbook playbooks/migrate.yml  # or keep that DaemonSet off the node",
                why="Its pod would compete with the agent, or replace the driver or runtime.",
            )


def _parse(item: Any) -> DaemonSet:
    pod = item["spec"]["template"]["spec"]
    selector = [
        Requirement(key, "In", [value]) for key, value in (pod.get("nodeSelector") or {}).items()
    ]
    affinity = (pod.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    terms = [term.get("matchExpressions") for term in (required or {}).get("nodeSelectorTerms", ())]
    alternatives = [
        selector
        + [Requirement(rule["key"], rule["operator"], rule.get("values") or []) for rule in term]
        for term in filter(None, terms)
    ]
    return DaemonSet(
        namespace=str(item["metadata"].get("namespace", "default")),
        name=str(item["metadata"]["name"]),
        images=[str(container.get("image")) for container in pod["containers"]],
        alternatives=alternatives if required else [selector],
    )
