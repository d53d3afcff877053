"""Exempts migrated nodes from a DaemonSet or DeviceConfig that no node label switches off."""

import json
from collections.abc import Iterator
from functools import partial

from gpunode.fleet.stack import DAEMONSETS
from gpunode.k8s.api import Api, ApiError, Object, name_of, node_path, set_entry

MIGRATED = "gpunode/migrated"
# A DeviceConfig can require a label but not exclude one, so the nodes that it keeps get this label.
AMD_OPERATOR = "gpunode/amd-operator"
DEVICE_CONFIGS = "/apis/amd.com/v1alpha1/deviceconfigs"
# The annotation in which a DaemonSet that we changed keeps its former update strategy.
FORMER_STRATEGY = "gpunode/former-update-strategy"
NOT_MIGRATED = {"key": MIGRATED, "operator": "DoesNotExist"}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def path_of(collection: str, namespace: str, name: str) -> str:
    group, _, plural = collection.rpartition("/")
    return f"{group}/namespaces/{namespace}/{plural}/{name}"


def exempt_from_daemonset(api: Api, daemonset: Object) -> Iterator[str]:
    """Keeps a DaemonSet off migrated nodes, and yields the action if it took one."""
    if api.edit(_path(DAEMONSETS, daemonset), _add_exemption):
        yield f"keep the DaemonSet {name_of(daemonset)} off migrated nodes, and set it to OnDelete"


def exempt_from_device_config(api: Api, config: Object) -> Iterator[str]:
    """Makes a DeviceConfig follow the label AMD_OPERATOR, and yields the action if it took one."""
    if AMD_OPERATOR not in (config["spec"].get("selector") or ()):
        for node in api.items("/api/v1/nodes", labelSelector=f"!{AMD_OPERATOR}"):
            api.edit(node_path(node["metadata"]["name"]), _keep_under_operator)
        api.edit(_path(DEVICE_CONFIGS, config), partial(_set_selectors, "true"))
        yield (
            f"label every node {AMD_OPERATOR}=true and add that to the selector of "
            f"the DeviceConfig {name_of(config)}, which restarts its pods once"
        )


def end_exemptions(api: Api) -> Iterator[str]:
    """Restores the DaemonSets and DeviceConfigs, which is safe once no migrated node is left."""
    for daemonset in api.items(DAEMONSETS):
        if FORMER_STRATEGY in daemonset["metadata"].get("annotations", ()):
            api.edit(_path(DAEMONSETS, daemonset), _remove_exemption)
            yield f"restore the DaemonSet {name_of(daemonset)}"
    for config in _device_configs(api):
        if api.edit(_path(DEVICE_CONFIGS, config), partial(_set_selectors, None)):
            yield f"restore the DeviceConfig {name_of(config)}"


def _device_configs(api: Api) -> list[Object]:
    try:
        return api.items(DEVICE_CONFIGS)
    except ApiError as error:
        if error.reason != "NotFound":
            raise
        return []


def _path(collection: str, item: Object) -> str:
    return path_of(collection, item["metadata"]["namespace"], item["metadata"]["name"])


def _add_exemption(daemonset: Object) -> None:
    spec, metadata = daemonset["spec"], daemonset["metadata"]
    affinity = spec["template"]["spec"].setdefault("affinity", {}).setdefault("nodeAffinity", {})
    for term in affinity.setdefault(REQUIRED, {"nodeSelectorTerms": [{}]})["nodeSelectorTerms"]:
        if NOT_MIGRATED not in term.setdefault("matchExpressions", []):
            term["matchExpressions"].append(NOT_MIGRATED)
    if FORMER_STRATEGY not in metadata.get("annotations", ()):
        set_entry(metadata, "annotations", FORMER_STRATEGY, json.dumps(spec["updateStrategy"]))
    # With a rolling update, the new template would restart the pods on every node.
    spec["updateStrategy"] = {"type": "OnDelete"}


def _remove_exemption(daemonset: Object) -> None:
    spec, metadata = daemonset["spec"], daemonset["metadata"]
    pod = spec["template"]["spec"]
    affinity = pod.get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get(REQUIRED, {}).get("nodeSelectorTerms", [])
    for term in terms:
        term["matchExpressions"] = [
            rule for rule in term.get("matchExpressions", ()) if rule != NOT_MIGRATED
        ]
    if not any(any(term.values()) for term in terms):
        affinity.pop(REQUIRED, None)
    if not affinity:
        pod.get("affinity", {}).pop("nodeAffinity", None)
    if not pod.get("affinity"):
        pod.pop("affinity", None)
    if former := metadata.get("annotations", {}).pop(FORMER_STRATEGY, None):
        spec["updateStrategy"] = json.loads(former)


def _keep_under_operator(node: Object) -> None:
    node["metadata"].setdefault("labels", {}).setdefault(AMD_OPERATOR, "true")


def _set_selectors(value: str | None, config: Object) -> None:
    """Sets our label in every selector, since a section with its own ignores the top-level one."""
    spec = config["spec"]
    sections = [
        section
        for section in spec.values()
        if isinstance(section, dict) and section.get("selector")
    ]
    for section in (spec, *sections):
        set_entry(section, "selector", AMD_OPERATOR, value)
