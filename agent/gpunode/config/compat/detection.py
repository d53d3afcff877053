"""Detects which of NVIDIA's formats a file is in, from its keys."""

import enum
import itertools

import yaml

from gpunode.config import suggestions
from gpunode.config.compat import helm, plugin_config
from gpunode.config.scalars import Schema
from gpunode.config.yaml_nodes import children


class FileFormat(enum.Enum):
    """A format in which the configuration of NVIDIA's device plugin may be written."""

    PLUGIN_FILE = enum.auto()
    PLUGIN_LOG = enum.auto()
    CONFIG_MAP = enum.auto()
    CLUSTER_POLICY = enum.auto()
    OTHER_MANIFEST = enum.auto()
    PLUGIN_CHART = enum.auto()
    OPERATOR_CHART = enum.auto()
    # The keys of these Helm values fit both charts equally well.
    EITHER_CHART = enum.auto()


KINDS = {"ConfigMap": FileFormat.CONFIG_MAP, "ClusterPolicy": FileFormat.CLUSTER_POLICY}
TOP_KEYS = (
    *plugin_config.SCHEMA["properties"],
    *helm.PLUGIN_CHART["properties"],
    *helm.OPERATOR["properties"],
    "kind",
)
# The charts have these keys at the top, but gpunode's format has them too, inside a section.
AMBIGUOUS_KEYS = {"dcgm", "enabled"}
# No section of these formats has this many keys. The limit bounds the time spent on a huge file.
MAX_KEYS_COMPARED = 64


def detect_format(node: yaml.Node, has_native_keys: bool = False) -> FileFormat | None:
    """Returns the format that best matches the mapping's keys, or None if none matches.

    `has_native_keys` says that the file also has some of gpunode's own keys.
    """
    keys = children(node)
    if "kind" in keys:
        return KINDS.get(str(keys["kind"].value), FileFormat.OTHER_MANIFEST)
    if "version" in keys and keys["version"].value == "v1":
        return FileFormat.PLUGIN_FILE
    schemas = helm.PLUGIN_CHART, helm.OPERATOR
    if not any(_may_be_helm_values(set(keys), schema, has_native_keys) for schema in schemas):
        return FileFormat.PLUGIN_FILE if is_plugin_file(node) else None

    plugin, operator = (_score(node, schema) for schema in schemas)
    if is_plugin_file(node) and _score(node, plugin_config.SCHEMA) >= max(plugin, operator):
        return FileFormat.PLUGIN_FILE
    if plugin == operator:
        return FileFormat.EITHER_CHART
    return FileFormat.PLUGIN_CHART if plugin > operator else FileFormat.OPERATOR_CHART


def is_plugin_file(node: yaml.Node) -> bool:
    """Returns whether the mapping has a top-level key of the plugin's `version: v1` file."""
    return any(name.lower() in plugin_config.SCHEMA["properties"] for name in children(node))


def _may_be_helm_values(keys: set[str], chart: Schema, has_native_keys: bool) -> bool:
    """Returns whether the keys suggest the values of this chart.

    Among gpunode's own keys, a single chart key that has no effect is more likely a typo.
    """
    unused = keys & set(chart["unused"]) - AMBIGUOUS_KEYS
    return bool(keys & chart["properties"].keys()) or len(unused) > (1 if has_native_keys else 0)


def _score(node: yaml.Node, schema: Schema) -> int:
    """Returns two points for each of the schema's keys at any depth, and one if it is misspelt."""
    names, score = _names(schema), 0
    for name, value in itertools.islice(children(node).items(), MAX_KEYS_COMPARED):
        if match := name if name in names else suggestions.find_misspelling(name, names):
            score += 2 if match == name else 1
            if "properties" in (child := schema["properties"].get(match, {})):
                score += _score(value, child)
    return score


def _names(schema: Schema) -> set[str]:
    return {*schema["properties"], *schema.get("unused", ()), *schema.get("unneeded", ())}
