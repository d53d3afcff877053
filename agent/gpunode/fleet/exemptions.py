"""Exempts migrated nodes from a DaemonSet that no node label switches off."""

import json
from collections.abc import Iterator

from gpunode.fleet.stack import DAEMONSETS
from gpunode.k8s.api import Api, Object, name_of, object_path, set_entry

MIGRATED = "gpunode/migrated"
# The annotation in which a DaemonSet that we changed keeps its former update strategy.
FORMER_STRATEGY = "gpunode/former-update-strategy"
NOT_MIGRATED = {"key": MIGRATED, "operator": "DoesNotExist"}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def exempt_from_daemonset(api: Api, daemonset: Object) -> Iterator[str]:
    """Keeps a DaemonSet off migrated nodes, and yields the action if it took one."""
    if api.edit(object_path(DAEMONSETS, daemonset["metadata"]), _add_exemption):
        yield f"keep the DaemonSet {name_of(daemonset)} off migrated nodes, and set it to OnDelete"


def end_exemptions(api: Api) -> Iterator[str]:
    """Restores the DaemonSets, which is safe once no migrated node is left."""
    for daemonset in api.items(DAEMONSETS):
        if FORMER_STRATEGY in daemonset["metadata"].get("annotations", ()):
            api.edit(object_path(DAEMONSETS, daemonset["metadata"]), _remove_exemption)
            yield f"restore the DaemonSet {name_of(daemonset)}"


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
