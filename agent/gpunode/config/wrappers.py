"""Tells which of NVIDIA's formats a file is in, from its keys."""

import enum
import itertools

import yaml

from gpunode.config import charts, nvidia, spelling
from gpunode.config.document import Schema, children


class Format(enum.Enum):
    PLUGIN_FILE = enum.auto()
    PLUGIN_LOG = enum.auto()
    CONFIG_MAP = enum.auto()
    CLUSTER_POLICY = enum.auto()
    OTHER_MANIFEST = enum.auto()
    PLUGIN_CHART = enum.auto()
    OPERATOR_CHART = enum.auto()
    # Values whose keys fit both charts equally well.
    EITHER_CHART = enum.auto()


KINDS = {"ConfigMap": Format.CONFIG_MAP, "ClusterPolicy": Format.CLUSTER_POLICY}
TOP_KEYS = (
    *nvidia.SCHEMA["properties"],
    *charts.PLUGIN_CHART["properties"],
    *charts.OPERATOR["properties"],
    "kind",
)
# The charts have these at the top, and our own format has them in a section.
AMBIGUOUS_KEYS = {"dcgm", "enabled"}
# More than any section of theirs has. It keeps a huge file from taking long.
MAX_KEYS_COMPARED = 64


def format_of(node: yaml.Node, is_beside_ours: bool = False) -> Format | None:
    """The format that has the most of the mapping's keys, or None if none of them has any."""
    keys = children(node)
    if "kind" in keys:
        return KINDS.get(str(keys["kind"].value), Format.OTHER_MANIFEST)
    if "version" in keys and keys["version"].value == "v1":
        return Format.PLUGIN_FILE
    schemas = charts.PLUGIN_CHART, charts.OPERATOR
    if not any(_is_values(set(keys), schema, is_beside_ours) for schema in schemas):
        return Format.PLUGIN_FILE if is_plugin_file(node) else None

    plugin, operator = (_score(node, schema) for schema in schemas)
    if is_plugin_file(node) and _score(node, nvidia.SCHEMA) >= max(plugin, operator):
        return Format.PLUGIN_FILE
    if plugin == operator:
        return Format.EITHER_CHART
    return Format.PLUGIN_CHART if plugin > operator else Format.OPERATOR_CHART


def is_plugin_file(node: yaml.Node) -> bool:
    return any(name.lower() in nvidia.SCHEMA["properties"] for name in children(node))


def _is_values(keys: set[str], chart: Schema, is_beside_ours: bool) -> bool:
    """One key without effect, among keys of ours, is more likely a mistake than Helm values."""
    unused = keys & set(chart["unused"]) - AMBIGUOUS_KEYS
    return bool(keys & chart["properties"].keys()) or len(unused) > (1 if is_beside_ours else 0)


def _score(node: yaml.Node, schema: Schema) -> int:
    """Two points for each of the schema's keys at any depth, and one for a misspelt one."""
    names, score = _names(schema), 0
    for name, value in itertools.islice(children(node).items(), MAX_KEYS_COMPARED):
        if meant := name if name in names else spelling.misspelt(name, names):
            score += 2 if meant == name else 1
            if "properties" in (child := schema["properties"].get(meant, {})):
                score += _score(value, child)
    return score


def _names(schema: Schema) -> set[str]:
    return {*schema["properties"], *schema.get("unused", ()), *schema.get("unneeded", ())}
