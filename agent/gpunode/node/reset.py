"""Removes the labels, conditions and label files that the agent has published."""

from gpunode.config.settings import Config, NodeConfig
from gpunode.host.changes import Changes
from gpunode.k8s.client import NodeApi, NodeError, open_node
from gpunode.model import problem_ids
from gpunode.node.condition import PREFIX
from gpunode.node.features_file import our_files
from gpunode.node.labels import reset_patch
from gpunode.util.root import Root
from gpunode.util.text import listed


def reset_node(root: Root, config: Config, dry_run: bool) -> Changes:
    """Restores the Node's original labels, and removes gpunode's conditions and label files."""
    changes = _reset_through_api(root, config.node, dry_run)
    paths = {profile.labels.file for profile in (config.base_profile, *config.profiles.values())}
    for path in our_files(root, *paths):
        changes.actions.append(f"delete {path}")
        if not dry_run:
            root.path(path).unlink()
    return changes


def _reset_through_api(root: Root, config: NodeConfig, dry_run: bool) -> Changes:
    try:
        with open_node(root, config) as api:
            return _reset(api, dry_run)
    except NodeError as error:
        if error.id == problem_ids.NODE_NOT_FOUND:
            return Changes(notes=[f"There is nothing to reset: {error}."])
        if error.id == problem_ids.NODE_NO_CREDENTIALS:
            return Changes(warnings=[f"If this host has a Node, its labels stay: {error}."])
        raise


def _reset(api: NodeApi, dry_run: bool) -> Changes:
    node, changes = api.get(), Changes()
    if patch := reset_patch(node["metadata"]):
        labels = sorted(patch["metadata"]["labels"].items())
        if removed := [key for key, value in labels if value is None]:
            changes.actions.append(f"remove the labels {listed(removed, 3)} from {api.name}")
        if restored := [f"{key}={value}" for key, value in labels if value is not None]:
            changes.actions.append(f"restore the labels {listed(restored, 3)} on {api.name}")
        if not dry_run:
            api.patch(patch)

    types = [condition["type"] for condition in node["status"].get("conditions", ())]
    if ours := [name for name in types if name.startswith(PREFIX)]:
        changes.actions.append(f"remove the conditions {listed(ours)} from {api.name}")
        if not dry_run:
            deletions = [{"type": name, "$patch": "delete"} for name in ours]
            api.patch({"status": {"conditions": deletions}}, "/status")
    return changes
