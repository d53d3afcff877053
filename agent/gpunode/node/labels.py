"""The smallest patch that brings a Node's labels into line, touching only our own."""

from collections.abc import Mapping
from typing import Any

# Lists the labels that we set, so that they are known as ours after any restart.
OWNED_ANNOTATION = "gpunode/labels"
# Lists, as key=value, what those that were someone else's said before we first changed them.
REPLACED_ANNOTATION = "gpunode/replaced-labels"


def label_patch(
    metadata: Mapping[str, Any], wanted: Mapping[str, str], remove_others: bool
) -> dict[str, Any] | None:
    """A merge patch, or None at rest. A label that was already right stays its maker's."""
    current = metadata.get("labels") or {}
    owned = owned_labels(metadata)

    changed = {key: value for key, value in wanted.items() if current.get(key) != value}
    outdated = owned - wanted.keys() if remove_others else set()
    if not changed and not outdated:
        return None
    annotations = {OWNED_ANNOTATION: ",".join(sorted((owned | changed.keys()) - outdated)) or None}
    if taken := {key: current[key] for key in (changed.keys() & current.keys()) - owned}:
        replaced = sorted((taken | _replaced_labels(metadata)).items())
        annotations[REPLACED_ANNOTATION] = ",".join(f"{key}={value}" for key, value in replaced)
    labels = {**changed, **dict.fromkeys(outdated)}
    return {"metadata": {"labels": labels, "annotations": annotations}}


def reset_patch(metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    """A merge patch that leaves the labels as they were before us, or None if they are."""
    labels = {**dict.fromkeys(owned_labels(metadata)), **_replaced_labels(metadata)}
    annotations = dict.fromkeys((OWNED_ANNOTATION, REPLACED_ANNOTATION))
    return {"metadata": {"labels": labels, "annotations": annotations}} if labels else None


def owned_labels(metadata: Mapping[str, Any]) -> set[str]:
    return set(_items(metadata, OWNED_ANNOTATION))


def _replaced_labels(metadata: Mapping[str, Any]) -> dict[str, str]:
    return dict(item.partition("=")[::2] for item in _items(metadata, REPLACED_ANNOTATION))


def _items(metadata: Mapping[str, Any], annotation: str) -> list[str]:
    return list(filter(None, (metadata.get("annotations") or {}).get(annotation, "").split(",")))
