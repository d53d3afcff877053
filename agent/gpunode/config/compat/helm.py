"""Reads the Helm values of NVIDIA's device plugin and of gpu-operator, and a ClusterPolicy.

Each reader returns what the chart or the operator would have passed to the plugin.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from gpunode.config import suggestions
from gpunode.config.compat import configmap, load_schema, plugin_config
from gpunode.config.compat.operator_container import PluginContainer
from gpunode.config.compat.plugin_flags import FlagOverrides
from gpunode.config.schema_reader import SchemaReader
from gpunode.config.yaml_nodes import children
from gpunode.util import goyaml

SCHEMAS = load_schema("helm")
PLUGIN_CHART, OPERATOR = SCHEMAS["pluginChart"], SCHEMAS["operator"]
CLUSTER_POLICY = {
    "type": "object",
    "required": ["spec"],
    "properties": {"spec": OPERATOR, "metadata": configmap.METADATA},
    "unneeded": ["apiVersion", "kind", "status"],
}


Values = dict[str, Any]


@dataclass(frozen=True)
class PluginDeployment:
    """The flags and config profiles with which NVIDIA's plugin was started."""

    overrides: FlagOverrides
    # This holds the values of `default_profile` and `profile_fallbacks`.
    profile_selection: Values
    # These are the files of the plugin's ConfigMap, by name.
    profiles: dict[str, yaml.Node]
    # This is set instead of `profiles` if the values only name a ConfigMap that is kept elsewhere.
    config_map_name: str | None


def read_plugin_chart(node: yaml.Node, reader: SchemaReader) -> PluginDeployment:
    """Reads the values of the device plugin's own Helm chart."""
    if section := children(node).get("mig"):
        reader.add_error(section, "mig", "unknown key in this chart; did you mean migStrategy?")
        reader.raise_errors()
    document = _read(node, PLUGIN_CHART, "config.map", reader)
    overrides = FlagOverrides(node, reader)
    # The chart documents `gfd.noTimestamp`, but its template reads only the top-level
    # `noTimestamp`. gpunode accepts both.
    if value := document.get("gfd", {}).get("noTimestamp"):
        overrides.set("GFD_NO_TIMESTAMP", value, "gfd.noTimestamp")
    for key, value, schema in _chart_variables(document, PLUGIN_CHART):
        given = goyaml.scalar(value) if isinstance(value, yaml.ScalarNode) else None
        if "boolean" in schema["type"] and not isinstance(given, bool):
            reason = "ignored, as the chart ignores it too; write true or false without quotes"
            reader.add_warning(value, key, reason)
        elif "string" in schema["type"] and not isinstance(given, str):
            reason = "ignored, as the chart ignores it too; write the value as one string"
            reader.add_warning(value, key, reason)
        else:
            overrides.set(schema["variable"], value, key)

    config = document.get("config", {})
    fallbacks = config.get("fallbackStrategies", ["named", "single"])
    return _deployment(overrides, config, config.get("map", {}), fallbacks)


def read_operator_chart(
    node: yaml.Node, reader: SchemaReader, overridden: set[str]
) -> PluginDeployment:
    """Reads the values of gpu-operator's Helm chart.

    `overridden` names the variables that gpunode's own keys in the same file override.
    """
    document = _read(node, OPERATOR, "devicePlugin.config.data", reader)
    config = document.get("devicePlugin", {}).get("config", {})
    if config.get("data") and not (config.get("create") and config.get("name")):
        reason = "gpunode uses this, although the chart needs `create: true` and a `name`"
        reader.add_warning(next(iter(config["data"].values())), "devicePlugin.config.data", reason)
    container = PluginContainer(node, "", reader, overridden)
    # A null or empty value removes the chart's default, and then gpu-operator sets no variable.
    if "strategy" not in document.get("mig", {}):
        container.set_default_strategy()
    return _operator_deployment(document, container)


def read_cluster_policy(
    node: yaml.Node, reader: SchemaReader, overridden: set[str]
) -> PluginDeployment:
    """Reads a ClusterPolicy, whose `spec` has the same keys as gpu-operator's Helm values."""
    document = _read(node, CLUSTER_POLICY, "spec.devicePlugin.config.data", reader)
    return _operator_deployment(
        document["spec"], PluginContainer(node, "spec.", reader, overridden)
    )


def _read(node: yaml.Node, schema: Values, profiles_key: str, reader: SchemaReader) -> Values:
    """Returns the validated document. `profiles_key` is the path of its config profiles."""
    profile_keys = [f"{profiles_key}.NAME.{key}" for key in plugin_config.KEYS]
    return reader.for_go_program(schema, other_keys=profile_keys).read_document(node, schema)


def _chart_variables(
    document: Values, schema: Values, parent: str = ""
) -> Iterator[tuple[str, yaml.Node, Values]]:
    """Yields the key, value and schema of each value that the chart turns into a variable."""
    for name, value in document.items():
        child, key = schema["properties"][name], suggestions.join_key(parent, name)
        if "variable" in child:
            yield key, value, child
        elif "properties" in child:
            yield from _chart_variables(value, child, key)


def _operator_deployment(spec: Values, container: PluginContainer) -> PluginDeployment:
    container.read(spec)
    config = spec.get("devicePlugin", {}).get("config", {})
    return _deployment(container.overrides, config, config.get("data", {}), ["empty"])


def _deployment(
    overrides: FlagOverrides, config: Values, profiles: dict[str, yaml.Node], fallbacks: list[str]
) -> PluginDeployment:
    profile_selection: Values = {"profile_fallbacks": fallbacks}
    if config.get("default"):
        profile_selection["default_profile"] = config["default"]
    return PluginDeployment(
        overrides, profile_selection, profiles, None if profiles else config.get("name")
    )
