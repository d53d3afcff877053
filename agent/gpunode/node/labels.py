"""The smallest patch that brings a Node's labels into line, touching only our own."""

from collections.abc import Mapping
from typing import Any

# Lists the labels that we set, so that they are known as ours after any restart.
OWNED_ANNOTATION = "gpunode/labels"


def label_patch(
    metadata: Mapping[str, Any], wanted: Mapping[str, str], remove_others: bool
) -> dict[str, Any] | None:
    """A JSON merge patch, or None at rest. A label that was already right stays its maker's."""
    current = metadata.get("labels") or {}
    recorded = (metadata.get("annotations") or {}).get(OWNED_ANNOTATION, "")
    owned = set(filter(None, recorded.split(",")))

    changed = {key: value for key, value in wanted.items() if current.get(key) != value}
    outdated = owned - wanted.keys() if remove_others else set()
    if not changed and not outdated:
        return None
    record = ",".join(sorted((owned | changed.keys()) - outdated))
    return {
        "metadata": {
            "labels": {**changed, **dict.fromkeys(outdated)},
            "annotations": {OWNED_ANNOTATION: record or None},
        }
    }
