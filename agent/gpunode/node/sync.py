"""One blocking round trip to the API server: read our Node, and patch it if it differs."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from gpunode.base.root import Root
from gpunode.config.settings import NodeConfig
from gpunode.model import Problem, Severity, Snapshot
from gpunode.node.api import NodeError, allocatable, open_node
from gpunode.node.condition import condition_of, condition_patch
from gpunode.node.labels import label_patch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    node_name: str | None = None
    allocatable: Mapping[str, int] | None = None
    problem: Problem | None = None


def sync_node(root: Root, config: NodeConfig, snapshot: Snapshot, wall_time: float) -> Outcome:
    try:
        with open_node(root, config) as api:
            node = api.get()
            if patch := label_patch(node["metadata"], snapshot.labels, snapshot.conclusive):
                api.patch(patch)
                log.info("changed %d labels on Node %s", len(patch["metadata"]["labels"]), api.name)
            if patch := condition_patch(node["status"], condition_of(snapshot), wall_time):
                api.patch(patch, "/status")
            return Outcome(api.name, {name: allocatable(node, name) for name in snapshot.resources})
    except NodeError as error:
        seen = f"labels are not published: {error}"
        return Outcome(
            error.node_name, problem=Problem(error.id, Severity.WARNING, seen, error.fix)
        )
