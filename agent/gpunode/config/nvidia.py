"""Translates the device plugin's `version: v1` file. nvidia.schema.json says what each key does."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from gpunode.config import spelling
from gpunode.config.document import Reader
from gpunode.util.yamlfile import LINE_END

SCHEMA_FILE = Path(__file__).with_name("nvidia.schema.json")
SCHEMA = json.loads(SCHEMA_FILE.read_text())
KEYS = tuple(spelling.paths_of(SCHEMA))
DOMAIN = "nvidia.com/"
STOCK = f"{DOMAIN}gpu"
MAX_NAME_LENGTH = 63
DEVICE = r"(GPU|MIG)-[0-9A-Za-z-]{1,59}|[0-9]{1,4}(:[0-9]{1,2})?"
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


def read(node: yaml.Node, reader: Reader) -> Values:
    """The plugin's file in its own keys. One of ours is a mistake in any of its sections."""
    return reader.like_go(SCHEMA, elsewhere=reader.own_keys).read_document(node, SCHEMA)


def translate(document: Values, node: yaml.Node, reader: Reader) -> Values:
    """Our keys, from a document that has been read under the schema."""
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
    given = {ours: section.get(theirs) for theirs, ours in names.items()}
    return {key: value for key, value in given.items() if value not in (None, "", [])}


def _full_name(name: str) -> str:
    return DOMAIN + name.removeprefix(DOMAIN)


def _pools(document: Values, node: yaml.Node, reader: Reader) -> list[Values]:
    """A resource's shared part comes before the rest of it, since the first pool to match wins."""
    resources = document.get("resources", {})
    named = [
        {"resource": _full_name(each["name"]), "products": [each["pattern"]], "whole": True}
        for each in resources.get("gpus", ())
    ]
    named += [
        {"resource": _full_name(each["name"]), "slices": [each["pattern"]]}
        for each in resources.get("mig", ())
    ]
    # The plugin's log shows this one, which it adds by itself.
    while named and _is_stock(named[-1]):
        named.pop()

    shares = list(_shares(document, node, reader))
    pools = []
    for pool in named:
        pools += [pool | share for name, share in shares if name == pool["resource"]]
        if not any(name == pool["resource"] and _takes_all(share) for name, share in shares):
            pools.append(pool)
    own_names = {pool["resource"] for pool in named}
    for name, share in shares:
        if name not in own_names or name.startswith((STOCK, f"{DOMAIN}mig-")):
            pools.append({"instead_of": name, **share})
    return pools


def _is_stock(pool: Values) -> bool:
    [pattern] = pool.get("products") or pool["slices"]
    by_profile = f"{DOMAIN}mig-{pattern.replace('+', '.')}"
    return bool(pool["resource"] == (STOCK if pattern == "*" else by_profile))


def _takes_all(share: Values) -> bool:
    return not share.keys() & {"gpus", "count"}


def _shares(document: Values, node: yaml.Node, reader: Reader) -> Iterator[tuple[str, Values]]:
    """Each shared resource's name, and what its pool adds."""
    sharing = document.get("sharing", {})
    is_mps = bool(sharing.get("mps", {}).get("resources"))
    section = sharing.get("mps" if is_mps else "timeSlicing", {})
    if is_mps and sharing.get("timeSlicing", {}).get("resources"):
        reader.warn(node, "sharing.timeSlicing", "ignored beside sharing.mps")
    if is_mps and section.get("failRequestsGreaterThanOne") is False:
        reader.warn(node, "sharing.mps.failRequestsGreaterThanOne", "always true here")

    common: Values = {"sharing": "mps" if is_mps else "time-slicing"}
    if section.get("failRequestsGreaterThanOne") and not is_mps:
        common["one_per_container"] = True
    if document.get("flags", {}).get("plugin", {}).get("sharedDevicesAllocationPolicy") == "packed":
        common["placement"] = "pack"
    for each in section.get("resources", ()):
        name = _full_name(each["name"])
        share = {**_devices(each.get("devices"), reader), "replicas": each["replicas"], **common}
        if each.get("rename") or section.get("renameByDefault"):
            share["resource"] = _full_name(each.get("rename") or f"{name}.shared")
            if len(share["resource"].removeprefix(DOMAIN)) > MAX_NAME_LENGTH:
                reader.refuse(node, share["resource"], f"over {MAX_NAME_LENGTH} characters")
        yield name, share


def _devices(node: yaml.Node | None, reader: Reader) -> Values:
    reader = reader.like_go({})
    if isinstance(node, yaml.SequenceNode):
        items = {
            "type": ["string", "integer"],
            "pattern": f"^({DEVICE})$",
            "examples": ["0", "0:1", "GPU-..."],
        }
        schema = {"type": "array", "minItems": 1, "maxItems": 128, "items": items}
        return {"gpus": reader.read(node, schema, "devices")}
    if node is None or node.value == "all":
        return {}
    return {"count": reader.read(node, {"type": "integer", "minimum": 1}, "devices")}


def in_log(text: str) -> tuple[str, int] | None:
    """The configuration that the plugin prints when it starts, and the line before it."""
    *before, rest = LINE_END.sub("\n", text).rsplit("Running with config:", 1)
    if not before or "#" in before[0].rpartition("\n")[2]:
        return None
    # What `kubectl logs --prefix --timestamps` puts before each line.
    rest = re.sub(r"(?m)^(\[pod/\S+\] )?(\d{4}-\d\d-\d\dT\S+ )?", "", rest)
    if printed := re.match(r"\s*\{.*?^\}|\s*\{.*?\} *$", rest, re.DOTALL | re.MULTILINE):
        return printed[0], before[0].count("\n")
    return None
