"""What the device plugin's Helm chart and gpu-operator pass to the plugin, given their values."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from gpunode.base import goyaml
from gpunode.config import manifests, nvidia, spelling
from gpunode.config.document import UNUSED, Reader, children
from gpunode.config.overrides import FLAGS, Overrides

SCHEMAS = json.loads(Path(__file__).with_name("wrappers.schema.json").read_text())
PLUGIN_CHART, OPERATOR = SCHEMAS["pluginChart"], SCHEMAS["operator"]
CLUSTER_POLICY = {
    "type": "object",
    "required": ["spec"],
    "properties": {"spec": OPERATOR, "metadata": manifests.METADATA},
    "unneeded": ["apiVersion", "kind", "status"],
}

# The second names that the plugin and gpu-feature-discovery have for a variable.
ALIASES = {
    "NVIDIA_CTK_PATH": "NVIDIA_CDI_HOOK_PATH",
    "DRIVER_ROOT_CTR_PATH": "CONTAINER_DRIVER_ROOT",
    "GFD_USE_NODE_FEATURE_API": "USE_NODE_FEATURE_API",
}
# Variables that they really read, and that have no key in the plugin's file.
OTHER_VARIABLES = (
    *("CDI_DISABLE_HOOKS", "CDI_ENABLED", "CDI_FEATURE_FLAGS", "CONFIG_FILE", "KUBELET_SOCKET"),
    *("DP_DISABLE_HEALTHCHECKS", "DP_ENABLE_HEALTHCHECKS"),
    *("GFD_CONFIG_FILE", "GFD_FAIL_ON_INIT_ERROR", "GFD_MIG_STRATEGY"),
    *("NVIDIA_DRIVER_CAPABILITIES", "NVIDIA_MIG_MONITOR_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
)
LABEL_VARIABLES = {name for name in FLAGS if name.startswith("GFD_")} | {"USE_NODE_FEATURE_API"}
ARGUMENT = re.compile(r"""(?:^|\s)--?([a-z][a-z-]+)(?:(=|\s+(?!-))["']?([^\s"';&|]*))?""")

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
    overrides = Overrides(node)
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


def read_operator_chart(node: yaml.Node, reader: Reader) -> Deployment:
    document = _read(node, OPERATOR, "devicePlugin.config.data", reader)
    config = document.get("devicePlugin", {}).get("config", {})
    if config.get("data") and not (config.get("create") and config.get("name")):
        reason = "used here, though the chart uses it only with `create: true` and a `name`"
        reader.warn(next(iter(config["data"].values())), "devicePlugin.config.data", reason)
    overrides = Overrides(node)
    # A null or empty value removes the chart's default, and then the operator sets no variable.
    if "strategy" not in document.get("mig", {}):
        overrides.set("MIG_STRATEGY", "single", "the chart's default for mig.strategy")
    return _of_operator(document, overrides, node, reader)


def read_cluster_policy(node: yaml.Node, reader: Reader) -> Deployment:
    document = _read(node, CLUSTER_POLICY, "spec.devicePlugin.config.data", reader)
    return _of_operator(document["spec"], Overrides(node), node, reader)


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


def _of_operator(spec: Values, overrides: Overrides, node: yaml.Node, reader: Reader) -> Deployment:
    """Sets the variables in the operator's order: its manifest, its switches, `env`, `args`."""
    # These say how a container gets its GPUs, which `auto` decides for a host.
    masked = ["PASS_DEVICE_SPECS", "DEVICE_LIST_STRATEGY", "DEVICE_ID_STRATEGY"]
    if spec.get("cdi", {}).get("enabled", True):
        masked.append("CDI_ANNOTATION_PREFIX")
        if spec.get("toolkit", {}).get("enabled", True):
            masked.append("NVIDIA_CDI_HOOK_PATH")
    for variable in masked:
        overrides.mask(variable, "the operator")

    if spec.get("driver", {}).get("rdma", {}).get("enabled"):
        overrides.set_default("MOFED_ENABLED", "true")
    for section, variable in (("gds", "GDS"), ("gds", "MOFED"), ("gdrcopy", "GDRCOPY")):
        if spec.get(section, {}).get("enabled"):
            overrides.set(f"{variable}_ENABLED", "true", f"{section}.enabled")
    strategy = spec.get("mig", {}).get("strategy")
    if strategy and goyaml.plain(strategy) not in (None, ""):
        overrides.set("MIG_STRATEGY", strategy, "mig.strategy")

    plugin = spec.get("devicePlugin", {})
    _set_variables(plugin.get("env", ()), "devicePlugin.env", set(FLAGS), overrides, reader)
    _set_variables(
        spec.get("gfd", {}).get("env", ()), "gfd.env", LABEL_VARIABLES, overrides, reader
    )
    _set_arguments(plugin.get("args", []), overrides, node, reader)
    if "DEVICE_LIST_STRATEGY" in overrides and "PASS_DEVICE_SPECS" not in overrides:
        overrides.set("PASS_DEVICE_SPECS", "true", "the operator")

    config = plugin.get("config", {})
    return _deployment(overrides, config, config.get("data", {}), ["empty"])


def _set_variables(
    entries: list[Values], key: str, effective: set[str], overrides: Overrides, reader: Reader
) -> None:
    real = (*FLAGS, *ALIASES, *OTHER_VARIABLES)
    # A variable's first name wins over its second, wherever each stands in the list.
    for entry in sorted(entries, key=lambda entry: str(entry["name"].value) not in ALIASES):
        place, name = entry["name"], str(entry["name"].value)
        variable = ALIASES.get(name, name)
        if variable in effective and "valueFrom" in entry:
            reader.refuse(place, f"{key}: {name}", "`valueFrom` cannot be followed; give `value`")
        elif variable in effective:
            overrides.set(variable, entry.get("value", ""), key)
        elif name not in real and (meant := spelling.misspelt(name, real)):
            reader.refuse(place, f"{key}: {name}", f"unknown variable; did you mean {meant}?")
        else:
            reader.warn(place, f"{key}: {name}", UNUSED)


def _set_arguments(args: list[str], overrides: Overrides, node: yaml.Node, reader: Reader) -> None:
    """Older operators pass `args` to the plugin. Newer ones run the first as a shell command."""
    words = args if args and args[0].startswith("-") else args[:1]
    names = {name.lower().replace("_", "-"): name for name in (*FLAGS, *ALIASES, *OTHER_VARIABLES)}
    command = re.split(r"nvidia-device-plugin(?=\s|$)", " ".join(words))[-1]
    given: dict[str, list[str]] = {}
    for name, separator, value in ARGUMENT.findall(command):
        variable = ALIASES.get(names.get(name, ""), names.get(name))
        if variable in FLAGS:
            is_switch = FLAGS[variable].schema.get("type") == "boolean" and separator != "="
            given.setdefault(variable, []).append("true" if is_switch else value)
        elif not variable and (meant := spelling.misspelt(name, names)):
            reader.refuse(node, f"devicePlugin.args: --{name}", f"did you mean --{meant}?")
        else:
            reader.warn(node, f"devicePlugin.args: --{name}", UNUSED)
    for variable, values in given.items():
        is_list = FLAGS[variable].schema.get("type") == "array"
        overrides.set(variable, ",".join(values) if is_list else values[-1], "devicePlugin.args")


def _deployment(
    overrides: Overrides, config: Values, profiles: dict[str, yaml.Node], fallbacks: list[str]
) -> Deployment:
    choice: Values = {"profile_fallbacks": fallbacks}
    if config.get("default"):
        choice["default_profile"] = config["default"]
    return Deployment(overrides, choice, profiles, None if profiles else config.get("name"))
