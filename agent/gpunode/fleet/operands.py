"""Switches the old GPU stack off on one node for a migration, and on again for a rollback."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from gpunode.fleet import exemptions
from gpunode.fleet.exemptions import MIGRATED
from gpunode.fleet.stack import DAEMONSETS, Component, components
from gpunode.host.changes import Changes
from gpunode.k8s.api import Api, Object, name_of, node_path, object_path, set_entry
from gpunode.k8s.node_lock import NodeLock
from gpunode.util.errors import GpunodeError
from gpunode.util.text import listed
from gpunode.vendors.operators import amd, nvidia
from gpunode.vendors.operators.daemonsets import TOOLKIT

# The Node's annotation that lists each label which we set, with the value that it had before.
FORMER_LABELS = "gpunode/migrated-from"
FROM_SCRATCH = "The node must be drained, and then set up with site.yml."
REFUSALS = {
    "driver": "the driver runs in a container, and every job would end with it",
    "dra-driver": "pods get their GPUs through DRA claims, which a device plugin cannot fulfil",
}


def describe_stack(lock: NodeLock) -> dict[str, Any]:
    """Returns the URLs of the old stack's `exporters`, and whether the stack `was_off` already."""
    urls = (component.metrics_url for component in components(lock.api, lock.node))
    return {"exporters": [url for url in urls if url], "was_off": _is_off(lock)}


def switch_off(lock: NodeLock, timeout: float) -> Changes:
    """Takes the old stack's pods off the node, and waits until they have gone."""
    api, node = lock.api, lock.api.get(node_path(lock.node))
    found, labels = list(components(api, lock.node)), node["metadata"].get("labels", {})
    configs = _device_configs(api, found)
    if obstacles := list(_obstacles(found, configs, labels)):
        raise GpunodeError(f"{lock.node} cannot be migrated: {' '.join(obstacles)}")

    lock.renew(2 * timeout)
    changes = Changes(notes=[_starting_point(found)])
    for component in found:
        if not component.is_operand and not component.owner and component.role != TOOLKIT:
            changes.actions += exemptions.exempt_from_daemonset(api, component.daemonset)
    for config in configs:
        changes.actions += amd.add_selector(api, config)

    our_labels = {MIGRATED: "true", **({amd.SELECTOR_LABEL: "false"} if configs else {})}
    # The validator goes last, because the other operands depend on it.
    for roles, more_labels in ((nvidia.OPERANDS, our_labels), ((nvidia.VALIDATOR,), {})):
        operand_labels = nvidia.switch_off_labels(labels, roles)
        changes.actions += _set_labels(lock, operand_labels | more_labels)
        if left := api.wait_until_none(partial(_remaining_pods, lock, roles), timeout):
            raise GpunodeError(f"after {timeout:g} s, {lock.node} still has {listed(left)}")
    return changes


def switch_on(lock: NodeLock) -> Changes:
    """Restores the Node's labels, and after the last migrated node the DaemonSets as well."""
    api, changes = lock.api, Changes()
    if _is_off(lock) and not any(map(_can_be_switched_on, api.items(DAEMONSETS))):
        raise GpunodeError("the cluster has no plugin to go back to, so the agent keeps the GPUs")
    lock.renew(0)

    def restore(node: Object) -> None:
        former = _former_labels(node)
        for key, value in former.items():
            is_selector = key == amd.SELECTOR_LABEL
            set_entry(node["metadata"], "labels", key, "true" if is_selector else value)
        set_entry(node["metadata"], "annotations", FORMER_LABELS, None)
        changes.actions = [f"restore the labels {listed(former)}"] if former else []

    api.edit(node_path(lock.node), restore)
    migrated = api.items("/api/v1/nodes", labelSelector=MIGRATED)
    if all(node["metadata"]["name"] == lock.node for node in migrated):
        changes.actions += exemptions.end_exemptions(api)
        changes.actions += amd.remove_selectors(api)
    return changes


def _is_off(lock: NodeLock) -> bool:
    labels = lock.api.get(node_path(lock.node))["metadata"].get("labels", ())
    return MIGRATED in labels and not _remaining_pods(lock, nvidia.OPERANDS)


def _can_be_switched_on(daemonset: Object) -> bool:
    """Whether a DaemonSet follows one of the labels that a migration sets."""
    selector = daemonset["spec"]["template"]["spec"].get("nodeSelector") or {}
    is_exempting = exemptions.FORMER_STRATEGY in daemonset["metadata"].get("annotations", ())
    selector_labels = {f"{nvidia.OPERAND_LABEL}device-plugin", amd.SELECTOR_LABEL}
    return is_exempting or bool(selector.keys() & selector_labels)


def _device_configs(api: Api, found: Sequence[Component]) -> list[Object]:
    """Returns the DeviceConfigs of AMD's operator that own any of the components."""
    names = {
        (component.pod["metadata"]["namespace"], component.owner["name"])
        for component in found
        if component.owner.get("kind") == amd.KIND
    }
    return [
        api.get(object_path(amd.DEVICE_CONFIGS, {"namespace": namespace, "name": name}))
        for namespace, name in sorted(names)
    ]


def _obstacles(
    found: Sequence[Component], configs: Sequence[Object], labels: Mapping[str, str]
) -> Iterator[str]:
    """Yields each reason why the stack cannot be switched off under running jobs."""
    for component in found:
        pod, owner_kind = name_of(component.pod), component.owner.get("kind")
        if component.role in REFUSALS:
            yield f"{REFUSALS[component.role]} ({pod}). {FROM_SCRATCH}"
        elif not component.is_operand and owner_kind not in (None, amd.KIND):
            yield f"{pod} belongs to a {owner_kind}. Exclude the node from that first."
    for config in configs:
        if amd.manages_driver(config):
            yield f"the DeviceConfig {name_of(config)} would unload its driver. {FROM_SCRATCH}"
    if obstacle := nvidia.obstacle(labels):
        yield obstacle


def _starting_point(found: Sequence[Component]) -> str:
    if any(component.role == TOOLKIT for component in found):
        return "The driver is installed on the host. The toolkit runs in a pod, which stays."
    return "The driver is installed on the host, and so is the toolkit if there is one."


def _set_labels(lock: NodeLock, wanted: Mapping[str, str]) -> list[str]:
    """Sets labels on the Node and records their former values. Returns the actions taken."""

    def change(node: Object) -> None:
        metadata = node["metadata"]
        former = {key: metadata.get("labels", {}).get(key) for key in wanted} | _former_labels(node)
        for key, value in wanted.items():
            set_entry(metadata, "labels", key, value)
        set_entry(metadata, "annotations", FORMER_LABELS, json.dumps(former, sort_keys=True))

    is_changed = wanted and lock.api.edit(node_path(lock.node), change)
    return [f"label {lock.node} {key}={value}" for key, value in wanted.items() if is_changed]


def _former_labels(node: Object) -> dict[str, str | None]:
    try:
        return dict(json.loads(node["metadata"].get("annotations", {}).get(FORMER_LABELS, "{}")))
    except (TypeError, ValueError):
        raise GpunodeError(f"the Node's annotation {FORMER_LABELS} is damaged") from None


def _remaining_pods(lock: NodeLock, roles: Sequence[str]) -> list[str]:
    """Returns the pods that have yet to go: operands in `roles`, and others but the toolkit.

    The toolkit stays, because on exit it would remove the handler that running pods restart with.
    """
    return [
        name_of(component.pod)
        for component in components(lock.api, lock.node)
        if (component.role in roles if component.is_operand else component.role != TOOLKIT)
    ]
