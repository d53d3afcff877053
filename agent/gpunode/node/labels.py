"""Computes the patches that set and remove gpunode's labels on a Node."""

from collections.abc import Mapping
from typing import Any

# This annotation lists the labels that gpunode set, so that it recognises them after a restart.
OWNED_ANNOTATION = "gpunode/labels"
# This annotation lists, as key=value, the original values of labels that gpunode overwrote.
REPLACED_ANNOTATION = "gpunode/replaced-labels"


def label_patch(
    metadata: Mapping[str, Any], wanted: Mapping[str, str], remove_others: bool
) -> dict[str, Any] | None:
    """Returns the smallest merge patch that sets the wanted labels, or None if there is no change.

    With `remove_others`, it also removes gpunode's labels that are not wanted. A label that already
    had the wanted value does not become gpunode's.
    """
    current = metadata.get("labels") or {}
    owned = owned_labels(metadata)

    changed = {key: value for key, value in wanted.items() if current.get(key) != value}
    outdated = owned - wanted.keys() if remove_others else set()
    if not changed and not outdated:
        return None
    annotations = {OWNED_ANNOTATION: ",".join(sorted((owned | changed.keys()) - outdated)) or None}
    if overwritten := {key: current[key] for key in (changed.keys() & current.keys()) - owned}:
        replaced = sorted((overwritten | _replaced_labels(metadata)).items())
        annotations[REPLACED_ANNOTATION] = ",".join(f"{key}={value}" for key, value in replaced)
    labels = {**changed, **dict.fromkeys(outdated)}
    return {"metadata": {"labels": labels, "annotations": annotations}}


def reset_patch(metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns a merge patch that restores the original labels, or None if there is no change."""
    labels = {**dict.fromkeys(owned_labels(metadata)), **_replaced_labels(metadata)}
    annotations = dict.fromkeys((OWNED_ANNOTATION, REPLACED_ANNOTATION))
    return {"metadata": {"labels": labels, "annotations": annotations}} if labels else None


def owned_labels(metadata: Mapping[str, Any]) -> set[str]:
    """Returns the keys of the labels that gpunode has set."""
    return set(_items(metadata, OWNED_ANNOTATION))


def _replaced_labels(metadata: Mapping[str, Any]) -> dict[str, str]:
    return dict(item.partition("=")[::2] for item in _items(metadata, REPLACED_ANNOTATION))


def _items(metadata: Mapping[str, Any], annotation: str) -> list[str]:
    return list(filter(None, (metadata.get("annotations") or {}).get(annotation, "").split(",")))
