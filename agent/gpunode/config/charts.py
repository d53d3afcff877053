"""What the device plugin's Helm chart and gpu-operator pass to the plugin, given their values."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from gpunode.config import manifests, nvidia, spelling
from gpunode.config.container import PluginContainer
from gpunode.config.document import Reader, children
from gpunode.config.overrides import Overrides
from gpunode.util import goyaml

SCHEMAS = json.loads(Path(__file__).with_name("wrappers.schema.json").read_text())
PLUGIN_CHART, OPERATOR = SCHEMAS["pluginChart"], SCHEMAS["operator"]
CLUSTER_POLICY = {
    "type": "object",
    "required": ["spec"],
    "properties": {"spec": OPERATOR, "metadata": manifests.METADATA},
    "unneeded": ["apiVersion", "kind", "status"],
}


Values = dict[str, Any]


@dataclass(frozen=True)
class Deployment:
    """How NVIDIA's plugin was started."""

    overrides: Overrides
    # `default_profile` and `profile_fallbacks`.
    choice: Values
    # The files of the plugin's ConfigMap, or else that ConfigMap's name if it is kept elsewhere.
    profiles: dict[str, yaml.Node]
    config_map: str | None


def read_plugin_chart(node: yaml.Node, reader: Reader) -> Deployment:
    if section := children(node).get("mig"):
        reader.refuse(section, "mig", "unknown key in this chart; did you mean migStrategy?")
        reader.raise_mistakes()
    document = _read(node, PLUGIN_CHART, "config.map", reader)
    overrides = Overrides(node, reader)
    # The chart lists this value, but its template reads only the one at the top.
    if value := document.get("gfd", {}).get("noTimestamp"):
        overrides.set("GFD_NO_TIMESTAMP", value, "gfd.noTimestamp")
    for key, value, schema in _chart_variables(document, PLUGIN_CHART):
        given = goyaml.scalar(value) if isinstance(value, yaml.ScalarNode) else None
        if "boolean" in schema["type"] and not isinstance(given, bool):
            reader.warn(value, key, "ignored, as it was by the chart: write true or false unquoted")
        elif "string" in schema["type"] and not isinstance(given, str):
            reader.warn(value, key, "ignored, as it was by the chart: write it as one string")
        else:
            overrides.set(schema["variable"], value, key)

    config = document.get("config", {})
    fallbacks = config.get("fallbackStrategies", ["named", "single"])
    return _deployment(overrides, config, config.get("map", {}), fallbacks)


def read_operator_chart(node: yaml.Node, reader: Reader, decided: set[str]) -> Deployment:
    """`decided` are the variables that our own keys in the same file replace."""
    document = _read(node, OPERATOR, "devicePlugin.config.data", reader)
    config = document.get("devicePlugin", {}).get("config", {})
    if config.get("data") and not (config.get("create") and config.get("name")):
        reason = "used here, though the chart uses it only with `create: true` and a `name`"
        reader.warn(next(iter(config["data"].values())), "devicePlugin.config.data", reason)
    container = PluginContainer(node, "", reader, decided)
    # A null or empty value removes the chart's default, and then the operator sets no variable.
    if "strategy" not in document.get("mig", {}):
        container.set_default_strategy()
    return _of_operator(document, container)


def read_cluster_policy(node: yaml.Node, reader: Reader, decided: set[str]) -> Deployment:
    document = _read(node, CLUSTER_POLICY, "spec.devicePlugin.config.data", reader)
    return _of_operator(document["spec"], PluginContainer(node, "spec.", reader, decided))


def _read(node: yaml.Node, schema: Values, profiles_key: str, reader: Reader) -> Values:
    elsewhere = [f"{profiles_key}.NAME.{key}" for key in nvidia.KEYS]
    return reader.like_go(schema, elsewhere=elsewhere).read_document(node, schema)


def _chart_variables(
    document: Values, schema: Values, parent: str = ""
) -> Iterator[tuple[str, yaml.Node, Values]]:
    for name, value in document.items():
        child, key = schema["properties"][name], spelling.join(parent, name)
        if "variable" in child:
            yield key, value, child
        elif "properties" in child:
            yield from _chart_variables(value, child, key)


def _of_operator(spec: Values, container: PluginContainer) -> Deployment:
    container.read(spec)
    config = spec.get("devicePlugin", {}).get("config", {})
    return _deployment(container.overrides, config, config.get("data", {}), ["empty"])


def _deployment(
    overrides: Overrides, config: Values, profiles: dict[str, yaml.Node], fallbacks: list[str]
) -> Deployment:
    choice: Values = {"profile_fallbacks": fallbacks}
    if config.get("default"):
        choice["default_profile"] = config["default"]
    return Deployment(overrides, choice, profiles, None if profiles else config.get("name"))
