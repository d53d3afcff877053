"""Reads this host's Node and patches it where it differs from the snapshot. The calls block."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpunode.config.settings import NodeConfig
from gpunode.k8s.client import NodeApi, NodeError, allocatable, open_node
from gpunode.model import Problem, Severity, Snapshot, problem_ids
from gpunode.node.condition import condition_of, condition_patch
from gpunode.node.labels import label_patch
from gpunode.util.root import Root
from gpunode.util.text import listed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SyncResult:
    """The result of one attempt to update the Node."""

    node_name: str | None = None
    allocatable: Mapping[str, int] | None = None
    problem: Problem | None = None
    has_patched: bool = False
    # How many seconds the API server has asked us to wait.
    retry_after: float = 0


def sync_node(root: Root, config: NodeConfig, snapshot: Snapshot, wall_time: float) -> SyncResult:
    """Updates the Node's labels and condition. A failure is returned as the result's problem."""
    try:
        with open_node(root, config) as api:
            node = api.get()
            # With a label file, node-feature-discovery sets the labels, so those that gpunode set
            # earlier must be removed.
            wanted = {} if snapshot.label_file else snapshot.labels
            labels = label_patch(node["metadata"], wanted, snapshot.is_authoritative)
            problem = labels and _patch_labels(api, labels, wanted)
            if condition := condition_patch(node["status"], condition_of(snapshot), wall_time):
                api.patch(condition, "/status")
            counts = {name: allocatable(node, name) for name in snapshot.resources}
            return SyncResult(api.name, counts, problem or None, bool(labels or condition))
    except NodeError as error:
        problem = Problem(
            error.id, Severity.WARNING, f"labels are not published: {error}", error.fix
        )
        return SyncResult(error.node_name, problem=problem, retry_after=error.retry_after)


def _patch_labels(
    api: NodeApi, patch: Mapping[str, Any], wanted: Mapping[str, str]
) -> Problem | None:
    """Applies a label patch, and returns a problem if any label is refused.

    After a refusal, as by an admission policy, each label is sent separately, so that the rest are
    still set.
    """
    keys = list(patch["metadata"]["labels"])
    if not (refusal := api.try_patch(patch)):
        log.info("changed %d labels on Node %s", len(keys), api.name)
        return None
    refused = keys
    if len(keys) > 1:
        refused = [key for key in keys if _is_refused(api, key, wanted)]
    if not refused:
        return None
    seen = f"the API server refuses the labels {listed(refused, 3)}: {refusal}"
    fix = "Check the cluster's admission policies."
    return Problem(problem_ids.NODE_LABELS_REFUSED, Severity.WARNING, seen, fix)


def _is_refused(api: NodeApi, key: str, wanted: Mapping[str, str]) -> bool:
    """Patches one label, and returns whether the API server refused it."""
    metadata = api.get()["metadata"]
    # The other labels are passed with their current values, so that the patch leaves them alone.
    unchanged = {name: value for name, value in metadata.get("labels", {}).items() if name != key}
    labels = unchanged | ({key: wanted[key]} if key in wanted else {})
    patch = label_patch(metadata, labels, remove_others=key not in wanted)
    return bool(patch and api.try_patch(patch))
