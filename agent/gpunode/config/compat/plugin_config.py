"""Reads the `version: v1` config file of NVIDIA's device plugin, and translates it.

plugin_config.schema.json says what each key becomes in gpunode.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from gpunode.config import suggestions
from gpunode.config.compat import load_schema
from gpunode.config.schema_reader import SchemaReader
from gpunode.util.yamlfile import LINE_END

SCHEMA = load_schema("plugin_config")
KEYS = tuple(suggestions.key_paths(SCHEMA))
DOMAIN = "nvidia.com/"
DEFAULT_RESOURCE = f"{DOMAIN}gpu"
MAX_NAME_LENGTH = 63
DEVICE_PATTERN = r"(GPU|MIG)-[0-9A-Za-z-]{1,59}|[0-9]{1,4}(:[0-9]{1,2})?"
INJECTION_KEYS = {
    "deviceListStrategy": "strategies",
    "deviceIDStrategy": "ids",
    "passDeviceSpecs": "pass_device_specs",
    "cdiAnnotationPrefix": "annotation_prefix",
    "nvidiaCTKPath": "hook_program",
}
LABEL_KEYS = {"outputFile": "file", "machineTypeFile": "machine_type_file"}
FEATURES = ("gds", "mofed", "gdrcopy")

Values = dict[str, Any]


def read(node: yaml.Node, reader: SchemaReader) -> Values:
    """Returns the plugin's config file, validated and still under the plugin's keys.

    One of gpunode's keys inside any of its sections is an error.
    """
    return reader.for_go_program(SCHEMA, other_keys=reader.gpunode_keys).read_document(node, SCHEMA)


def translate(document: Values, node: yaml.Node, reader: SchemaReader) -> Values:
    """Returns gpunode's settings for a document that `read` returned."""
    flags, imex = document.get("flags", {}), document.get("imex", {})
    injection = _renamed(flags.get("plugin", {}), INJECTION_KEYS)
    injection |= _renamed(imex, {"channelIDs": "imex_channels", "required": "imex_required"})
    if any(f"{name}Enabled" in flags for name in FEATURES):
        injection["features"] = [name for name in FEATURES if flags.get(f"{name}Enabled")]

    labels = _renamed(flags.get("gfd", {}), LABEL_KEYS)
    if "noTimestamp" in flags.get("gfd", {}):
        labels["timestamp"] = not flags["gfd"]["noTimestamp"]
    if flags.get("useNodeFeatureAPI") is False:
        labels["output"] = "file"

    values = {
        "mig_strategy": flags.get("migStrategy"),
        "pools": _pools(document, node, reader),
        "injection": injection,
        "labels": labels,
    }
    return {key: value for key, value in values.items() if value}


def _renamed(section: Values, names: dict[str, str]) -> Values:
    """Returns a section's non-empty values under gpunode's keys."""
    given = {gpunode_key: section.get(plugin_key) for plugin_key, gpunode_key in names.items()}
    return {key: value for key, value in given.items() if value not in (None, "", [])}


def _full_name(name: str) -> str:
    return DOMAIN + name.removeprefix(DOMAIN)


def _pools(document: Values, node: yaml.Node, reader: SchemaReader) -> list[Values]:
    """Returns the pools for the plugin's `resources` and `sharing` sections.

    The shared part of a resource comes before the rest of it, because the first matching pool wins.
    """
    resources = document.get("resources", {})
    named = [
        {"resource": _full_name(entry["name"]), "products": [entry["pattern"]], "whole": True}
        for entry in resources.get("gpus", ())
    ]
    named += [
        {"resource": _full_name(entry["name"]), "slices": [entry["pattern"]]}
        for entry in resources.get("mig", ())
    ]
    # The plugin appends its default resources to this list, and its log shows them. They need
    # no pool.
    while named and _is_default_resource(named[-1]):
        named.pop()

    shares = list(_shared_resources(document, node, reader))
    pools = []
    for pool in named:
        pools += [pool | share for name, share in shares if name == pool["resource"]]
        if not any(
            name == pool["resource"] and _shares_all_devices(share) for name, share in shares
        ):
            pools.append(pool)
    custom_names = {pool["resource"] for pool in named}
    for name, share in shares:
        if name not in custom_names or name.startswith((DEFAULT_RESOURCE, f"{DOMAIN}mig-")):
            pools.append({"instead_of": name, **share})
    return pools


def _is_default_resource(pool: Values) -> bool:
    [pattern] = pool.get("products") or pool["slices"]
    by_profile = f"{DOMAIN}mig-{pattern.replace('+', '.')}"
    return bool(pool["resource"] == (DEFAULT_RESOURCE if pattern == "*" else by_profile))


def _shares_all_devices(share: Values) -> bool:
    return not share.keys() & {"gpus", "count"}


def _shared_resources(
    document: Values, node: yaml.Node, reader: SchemaReader
) -> Iterator[tuple[str, Values]]:
    """Yields the name of each shared resource, and the pool keys that describe its sharing."""
    sharing = document.get("sharing", {})
    is_mps = bool(sharing.get("mps", {}).get("resources"))
    section = sharing.get("mps" if is_mps else "timeSlicing", {})
    if is_mps and sharing.get("timeSlicing", {}).get("resources"):
        reader.add_warning(node, "sharing.timeSlicing", "ignored, because sharing.mps is set too")
    if is_mps and section.get("failRequestsGreaterThanOne") is False:
        reader.add_warning(
            node,
            "sharing.mps.failRequestsGreaterThanOne",
            "ignored, because gpunode always limits a container to one MPS replica",
        )

    common: Values = {"sharing": "mps" if is_mps else "time-slicing"}
    if section.get("failRequestsGreaterThanOne") and not is_mps:
        common["one_per_container"] = True
    if document.get("flags", {}).get("plugin", {}).get("sharedDevicesAllocationPolicy") == "packed":
        common["placement"] = "pack"
    for entry in section.get("resources", ()):
        name = _full_name(entry["name"])
        share = {
            **_device_selector(entry.get("devices"), reader),
            "replicas": entry["replicas"],
            **common,
        }
        if entry.get("rename") or section.get("renameByDefault"):
            share["resource"] = _full_name(entry.get("rename") or f"{name}.shared")
            if len(share["resource"].removeprefix(DOMAIN)) > MAX_NAME_LENGTH:
                reader.add_error(
                    node, share["resource"], f"the name is longer than {MAX_NAME_LENGTH} characters"
                )
        yield name, share


def _device_selector(node: yaml.Node | None, reader: SchemaReader) -> Values:
    """Returns the pool keys for a `devices` value, which is `all`, a count or a list."""
    reader = reader.for_go_program({})
    if isinstance(node, yaml.SequenceNode):
        items = {
            "type": ["string", "integer"],
            "pattern": f"^({DEVICE_PATTERN})$",
            "examples": ["0", "0:1", "GPU-..."],
        }
        schema = {"type": "array", "minItems": 1, "maxItems": 128, "items": items}
        return {"gpus": reader.read(node, schema, "devices")}
    if node is None or node.value == "all":
        return {}
    return {"count": reader.read(node, {"type": "integer", "minimum": 1}, "devices")}


def find_in_log(text: str) -> tuple[str, int] | None:
    """Returns the config that the plugin logs at its start, and the number of lines before it.

    The result is None if the text is not such a log. If the log has several, the last is returned.
    """
    *before, rest = LINE_END.sub("\n", text).rsplit("Running with config:", 1)
    if not before or "#" in before[0].rpartition("\n")[2]:
        return None
    # `kubectl logs --prefix --timestamps` puts the pod and the time before each line.
    rest = re.sub(r"(?m)^(\[pod/\S+\] )?(\d{4}-\d\d-\d\dT\S+ )?", "", rest)
    if printed := re.match(r"\s*\{.*?^\}|\s*\{.*?\} *$", rest, re.DOTALL | re.MULTILINE):
        return printed[0], before[0].count("\n")
    return None
