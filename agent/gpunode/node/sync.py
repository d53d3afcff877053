"""One blocking round trip to the API server: read our Node, and patch it if it differs."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpunode.config.settings import NodeConfig
from gpunode.k8s.client import NodeApi, NodeError, allocatable, open_node
from gpunode.model import Problem, ProblemId, Severity, Snapshot, problem_ids
from gpunode.node.condition import condition_of, condition_patch
from gpunode.node.labels import label_patch
from gpunode.util.root import Root
from gpunode.util.text import listed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    node_name: str | None = None
    allocatable: Mapping[str, int] | None = None
    problem: Problem | None = None
    has_patched: bool = False
    retry_after: float = 0


def sync_node(root: Root, config: NodeConfig, snapshot: Snapshot, wall_time: float) -> Outcome:
    try:
        with open_node(root, config) as api:
            node = api.get()
            # With a file, the labels are NFD's to set, and any that we set earlier must go.
            wanted = {} if snapshot.label_file else snapshot.labels
            labels = label_patch(node["metadata"], wanted, snapshot.is_authoritative)
            problem = labels and _patch_labels(api, labels, wanted)
            if condition := condition_patch(node["status"], condition_of(snapshot), wall_time):
                api.patch(condition, "/status")
            counts = {name: allocatable(node, name) for name in snapshot.resources}
            return Outcome(api.name, counts, problem or None, bool(labels or condition))
    except NodeError as error:
        problem = Problem(
            ProblemId(error.id), Severity.WARNING, f"labels are not published: {error}", error.fix
        )
        return Outcome(error.node_name, problem=problem, retry_after=error.retry_after)


def _patch_labels(
    api: NodeApi, patch: Mapping[str, Any], wanted: Mapping[str, str]
) -> Problem | None:
    """A label that the server refuses, as an admission policy may, does not cost the rest."""
    keys = list(patch["metadata"]["labels"])
    if not (objection := api.try_patch(patch)):
        log.info("changed %d labels on Node %s", len(keys), api.name)
        return None
    refused = keys
    if len(keys) > 1:
        refused = [key for key in keys if _is_refused(api, key, wanted)]
    if not refused:
        return None
    seen = f"the API server refuses the labels {listed(refused, 3)}: {objection}"
    return Problem(
        problem_ids.NODE_LABELS_REFUSED, Severity.WARNING, seen, "Check its admission policies."
    )


def _is_refused(api: NodeApi, key: str, wanted: Mapping[str, str]) -> bool:
    metadata = api.get()["metadata"]
    # Our other labels are wanted as they are.
    others = {name: value for name, value in metadata.get("labels", {}).items() if name != key}
    alone = others | ({key: wanted[key]} if key in wanted else {})
    patch = label_patch(metadata, alone, remove_others=key not in wanted)
    return bool(patch and api.try_patch(patch))
