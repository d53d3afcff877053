"""GPU DaemonSets that would come to this node because of our labels."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpunode.k8s.selectors import Labels, Requirement
from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.errors import GpunodeError
from gpunode.vendors.registry import VENDORS

# Matches the DaemonSets that do the agent's work, or replace the driver or the container runtime.
GPU_STACK = re.compile("|".join(vendor.daemonset_pattern for vendor in VENDORS))


@dataclass(frozen=True)
class DaemonSet:
    namespace: str
    name: str
    images: Sequence[str]
    # It runs where all requirements of any one of these hold.
    alternatives: Sequence[Sequence[Requirement]]

    def selects(self, labels: Labels) -> bool:
        return any(all(each.is_met_by(labels) for each in terms) for terms in self.alternatives)


def parse_daemonsets(listing: Any) -> list[DaemonSet]:
    try:
        return [_parse(item) for item in listing.get("items", [listing])]
    except (AttributeError, KeyError, TypeError):
        raise GpunodeError("not what `kubectl get daemonsets -A -o json` prints") from None


def examine(
    daemonsets: Sequence[DaemonSet], without_ours: Labels, with_ours: Labels
) -> Iterator[Problem]:
    for each in daemonsets:
        is_gpu_stack = any(map(GPU_STACK.search, (each.name, *each.images)))
        if is_gpu_stack and each.selects(with_ours):
            cause = "selects this node" if each.selects(without_ours) else "follows our labels"
            yield Problem(
                problem_ids.NODE_GPU_DAEMONSET,
                Severity.WARNING,
                seen=f"the DaemonSet {each.namespace}/{each.name} {cause}",
                fix="ansible-playbook playbooks/migrate.yml  # or keep that DaemonSet off the node",
                why="Its pod would compete with the agent, or replace the driver or runtime.",
            )


def _parse(item: Any) -> DaemonSet:
    pod = item["spec"]["template"]["spec"]
    selector = [Requirement(k, "In", [v]) for k, v in (pod.get("nodeSelector") or {}).items()]
    affinity = (pod.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    terms = [each.get("matchExpressions") for each in (required or {}).get("nodeSelectorTerms", ())]
    alternatives = [
        selector + [Requirement(e["key"], e["operator"], e.get("values") or []) for e in term]
        for term in filter(None, terms)
    ]
    return DaemonSet(
        namespace=str(item["metadata"].get("namespace", "default")),
        name=str(item["metadata"]["name"]),
        images=[str(container.get("image")) for container in pod["containers"]],
        alternatives=alternatives if required else [selector],
    )
