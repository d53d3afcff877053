"""Finds NVIDIA's settings in a ConfigMap, a ClusterPolicy, or either chart's Helm values."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from gpunode.config import nvidia
from gpunode.config.document import Reader, mapping_of

SCHEMA_FILE = Path(__file__).with_name("wrappers.schema.json")
SCHEMAS = json.loads(SCHEMA_FILE.read_text())
PLUGIN_MARKS = {"config", "compatWithCPUManager", "mps"}
OPERATOR_MARKS = {"devicePlugin", "operator", "toolkit", "mig", "migManager", "driver", "cdi"}

Values = dict[str, Any]


@dataclass(frozen=True)
class Unwrapped:
    """All in our keys, but for the profiles, which are yet to be read."""

    values: Values = field(default_factory=dict)
    profiles: dict[str, yaml.Node] = field(default_factory=dict)
    # Upstream sets these in the environment, which wins over every profile.
    overrides: Values = field(default_factory=dict)


def unwrap(node: yaml.MappingNode, reader: Reader) -> Unwrapped | None:
    """None if the mapping is nothing of NVIDIA's."""
    entries = {name: value for name, (_, value) in reader.entries(node, "").items()}
    kind = entries["kind"].value if "kind" in entries else None
    if kind == "ConfigMap":
        document = reader.read_leniently(node, SCHEMAS["configMap"])
        return Unwrapped(profiles=document.get("data", {}))
    if kind == "ClusterPolicy" and "spec" in entries:
        return _of_operator(entries["spec"], reader)
    if kind is not None:
        reader.refuse(entries["kind"], "kind", "give one ConfigMap or ClusterPolicy")
        return Unwrapped()
    if entries.keys() & nvidia.SCHEMA["properties"].keys() - {"resources"}:
        return Unwrapped(_of_file(node, reader))
    # First, since the plugin's chart has some of the operator's keys too.
    if entries.keys() & (PLUGIN_MARKS | _flags().keys()):
        return _of_plugin_chart(node, reader)
    if entries.keys() & OPERATOR_MARKS:
        return _of_operator(node, reader)
    return Unwrapped(_of_file(node, reader)) if "resources" in entries else None


def _of_file(node: yaml.Node, reader: Reader) -> Values:
    return nvidia.translate(reader.read_leniently(node, nvidia.SCHEMA), node, reader)


def _of_plugin_chart(node: yaml.Node, reader: Reader) -> Unwrapped:
    """Its top-level values have the names of the flags."""
    flags = _flags()
    flags["compatWithCPUManager"] = flags["passDeviceSpecs"]
    schema = SCHEMAS["pluginChart"]
    properties = {name: {"type": ["object", "array", "string"]} for name in flags}
    document = reader.read_leniently(
        node, {**schema, "properties": properties | schema["properties"]}
    )
    config = document.pop("config", {})
    given = [(flags[name], value) for name, value in document.items() if name in flags]
    if "noTimestamp" in document.get("gfd", {}):
        given.append((flags["noTimestamp"], document["gfd"]["noTimestamp"]))

    values: Values = {"profile_fallbacks": config.get("fallbackStrategies", ["named", "single"])}
    values |= _choice(config, "map", node, reader)
    return Unwrapped(values, config.get("map", {}), _of_flags(given, node, reader))


def _of_operator(node: yaml.Node, reader: Reader) -> Unwrapped:
    document = reader.read_leniently(node, SCHEMAS["operator"])
    plugin, variables = document.get("devicePlugin", {}), _flags(by="variable")
    given = []
    if "strategy" in document.get("mig", {}):
        given.append((variables["MIG_STRATEGY"], document["mig"]["strategy"]))
    for each in plugin.get("env", ()):
        if each["name"] in variables and "value" in each:
            given.append((variables[each["name"]], each["value"]))
        else:
            reader.warn(node, f"devicePlugin.env: {each['name']}", "means nothing on a host")

    switches = {**document, "mofed": document.get("driver", {}).get("rdma", {})}
    values: Values = {"mig_strategy": "single", "profile_fallbacks": ["empty"]}
    if features := [name for name in nvidia.FEATURES if switches.get(name, {}).get("enabled")]:
        values["injection"] = {"features": features}
    config = plugin.get("config", {})
    values |= _choice(config, "data", node, reader)
    return Unwrapped(values, config.get("data", {}), _of_flags(given, node, reader))


def _choice(config: Values, key: str, node: yaml.Node, reader: Reader) -> Values:
    if config.get("name") and not config.get(key):
        reason = f"the profiles are in the ConfigMap {config['name']}: give that instead"
        reader.refuse(node, "config.name", reason)
    return {"default_profile": config["default"]} if config.get("default") else {}


def _flags(by: str = "name") -> dict[str, tuple[str, ...]]:
    """Each flag's place in the `version: v1` file, by its name or by its variable."""
    found = {}
    sections: list[tuple[tuple[str, ...], Values]] = [((), nvidia.SCHEMA)]
    for path, section in sections:
        for name, child in section.get("properties", {}).items():
            sections.append(((*path, name), child))
            if "variable" in child:
                found[child["variable"] if by == "variable" else name] = (*path, name)
    return found


def _of_flags(
    given: list[tuple[tuple[str, ...], yaml.Node]], node: yaml.Node, reader: Reader
) -> Values:
    tree: Values = {}
    for (*sections, name), value in given:
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return _of_file(mapping_of(tree, node), reader)
