"""Switches the old GPU stack off for one node, and on again."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from gpunode.fleet import selectors
from gpunode.fleet.claim import Claim
from gpunode.fleet.cluster import Cluster, Object, name_of, node_path, put
from gpunode.fleet.selectors import AMD_OPERATOR, DEVICE_CONFIGS, MIGRATED
from gpunode.fleet.stack import DAEMONSETS, OPERAND_LABEL, Component, components
from gpunode.host.changes import Changes
from gpunode.util.errors import GpunodeError
from gpunode.util.text import listed

# On the Node: each label that we set, with its value before that.
FORMER_LABELS = "gpunode/migrated-from"
OPERANDS = (
    *("device-plugin", "gpu-feature-discovery", "dcgm-exporter", "dcgm", "mig-manager"),
    "node-status-exporter",
)
# Last, since the others wait for its files, which go with it.
VALIDATOR = "operator-validator"
# Its end would rewrite the runtime's configuration, and take the handler that pods restart with.
TOOLKIT = "container-toolkit"
FROM_SCRATCH = "See docs/guides/migrate.md: the node must be drained, and set up with site.yml."
REFUSALS = {
    "driver": "the driver is a container's, and every job would end with it",
    "dra-driver": "pods get their GPUs through DRA claims, which a device plugin cannot serve",
}


def switch_off(claim: Claim, timeout: float) -> Changes:
    cluster, node = claim.cluster, claim.cluster.get(node_path(claim.node))
    found, labels = list(components(cluster, claim.node)), node["metadata"].get("labels", {})
    configs = _device_configs(cluster, found)
    if obstacles := list(_obstacles(found, configs, labels)):
        raise GpunodeError(f"{claim.node} cannot be taken over: {' '.join(obstacles)}")

    claim.confirm(2 * timeout)
    changes = Changes(notes=[_starting_point(found)])
    for each in found:
        if not each.is_operand and not each.owner and each.role != TOOLKIT:
            changes.actions += selectors.exempt_from_daemonset(cluster, each.daemonset)
    for config in configs:
        changes.actions += selectors.exempt_from_device_config(cluster, config)

    has_operator = any(key.startswith(OPERAND_LABEL) for key in labels)
    own = {MIGRATED: "true", **({AMD_OPERATOR: "false"} if configs else {})}
    for roles, more in ((OPERANDS, own), ((VALIDATOR,), {})):
        switches = {OPERAND_LABEL + role: "false" for role in roles if has_operator}
        changes.actions += _label(claim, switches | more)
        if left := cluster.wait_until_none(partial(_remaining, claim, roles), timeout):
            raise GpunodeError(f"after {timeout:g} s, {claim.node} still has {listed(left)}")
    return changes


def is_off(claim: Claim) -> bool:
    labels = claim.cluster.get(node_path(claim.node))["metadata"].get("labels", ())
    return MIGRATED in labels and not _remaining(claim, OPERANDS)


def switch_on(claim: Claim) -> Changes:
    cluster, changes = claim.cluster, Changes()
    if is_off(claim) and not any(map(_is_switched_off_by_us, cluster.items(DAEMONSETS))):
        raise GpunodeError("the cluster has no plugin to go back to, so the agent goes on serving")
    claim.confirm(0)

    def restore(node: Object) -> None:
        former = _former_labels(node)
        for key, value in former.items():
            put(node["metadata"], "labels", key, "true" if key == AMD_OPERATOR else value)
        put(node["metadata"], "annotations", FORMER_LABELS, None)
        changes.actions = [f"restore the labels {listed(former)}"] if former else []

    cluster.edit(node_path(claim.node), restore)
    migrated = cluster.items("/api/v1/nodes", labelSelector=MIGRATED)
    if all(node["metadata"]["name"] == claim.node for node in migrated):
        changes.actions += selectors.end_exemptions(cluster)
    return changes


def _is_switched_off_by_us(daemonset: Object) -> bool:
    selector = daemonset["spec"]["template"]["spec"].get("nodeSelector") or {}
    is_exempting = selectors.FORMER_STRATEGY in daemonset["metadata"].get("annotations", ())
    return is_exempting or bool(selector.keys() & {f"{OPERAND_LABEL}device-plugin", AMD_OPERATOR})


def _device_configs(cluster: Cluster, found: Sequence[Component]) -> list[Object]:
    paths = {
        selectors.path_of(DEVICE_CONFIGS, each.pod["metadata"]["namespace"], each.owner["name"])
        for each in found
        if each.owner.get("kind") == "DeviceConfig"
    }
    return [cluster.get(path) for path in sorted(paths)]


def _obstacles(
    found: Sequence[Component], configs: Sequence[Object], labels: Mapping[str, str]
) -> Iterator[str]:
    for each in found:
        if each.role in REFUSALS:
            yield f"{REFUSALS[each.role]} ({name_of(each.pod)}). {FROM_SCRATCH}"
        elif not each.is_operand and each.owner.get("kind") not in (None, "DeviceConfig"):
            yield f"{name_of(each.pod)} is a {each.owner['kind']}'s: take the node out of that."
    for config in configs:
        if (config["spec"].get("driver") or {}).get("enable"):
            yield f"the DeviceConfig {name_of(config)} would unload its driver. {FROM_SCRATCH}"
    if any(k.startswith(OPERAND_LABEL) and v.startswith("paused-") for k, v in labels.items()):
        yield "gpu-operator is changing its MIG layout or driver: let that end first."


def _starting_point(found: Sequence[Component]) -> str:
    if any(each.role == TOOLKIT for each in found):
        return "The driver is the host's, and the toolkit is a pod's. That pod stays."
    return "The driver is the host's, as is any toolkit."


def _label(claim: Claim, wanted: Mapping[str, str]) -> list[str]:
    def change(node: Object) -> None:
        metadata = node["metadata"]
        former = {key: metadata.get("labels", {}).get(key) for key in wanted} | _former_labels(node)
        for key, value in wanted.items():
            put(metadata, "labels", key, value)
        put(metadata, "annotations", FORMER_LABELS, json.dumps(former, sort_keys=True))

    is_changed = wanted and claim.cluster.edit(node_path(claim.node), change)
    return [f"label {claim.node} {key}={value}" for key, value in wanted.items() if is_changed]


def _former_labels(node: Object) -> dict[str, str | None]:
    try:
        return dict(json.loads(node["metadata"].get("annotations", {}).get(FORMER_LABELS, "{}")))
    except (TypeError, ValueError):
        raise GpunodeError(f"the Node's annotation {FORMER_LABELS} is damaged") from None


def _remaining(claim: Claim, roles: Sequence[str]) -> list[str]:
    return [
        name_of(each.pod)
        for each in components(claim.cluster, claim.node)
        if (each.role in roles if each.is_operand else each.role != TOOLKIT)
    ]
