"""The tables in docs/reference/, made from the schemas, the metric catalogues and the roles."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from markup import Row, code_list, paragraphs, table

from gpunode.config.compat import helm, plugin_config
from gpunode.config.config_file import SCHEMA
from gpunode.exporter.catalogue import CATALOGUE
from gpunode.util import yamlfile
from gpunode.vendors.amd.metrics import SERIES
from gpunode.vendors.amd.ras import BLOCKS
from gpunode.vendors.nvidia.fields import FIELDS

Schema = dict[str, Any]
ROLES = Path(__file__).parents[1] / "roles"


def _described_keys(schema: Schema, prefix: str = "") -> Iterator[tuple[str, Schema]]:
    """Yields the dotted name and the schema of each key that has a description, at any depth."""
    for name, child in schema.get("properties", {}).items():
        if "description" in child:
            yield prefix + name, child
        yield from _described_keys(child, f"{prefix}{name}.")
        yield from _described_keys(child.get("items", {}), f"{prefix}{name}[].")


def _allowed_values(schema: Schema) -> str:
    if schema["type"] == "array":
        size = f"a list of up to {schema['maxItems']}" if "maxItems" in schema else "a list"
        items = _allowed_values(schema["items"])
        return f"{size}: {items}" if items else size
    if "enum" in schema:
        return code_list(schema["enum"])
    if "minimum" in schema:
        end = f"to {schema['maximum']}" if "maximum" in schema else "or more"
        return f"{schema['minimum']} {end}"
    if "maxProperties" in schema:
        return f"up to {schema['maxProperties']} entries"
    if "examples" in schema and "default" not in schema:
        return f"for example `{schema['examples'][0]}`"
    return {"boolean": "true or false", "object": ""}.get(str(schema["type"]), "text")


def _default(schema: Schema) -> str:
    default = json.dumps(schema.get("default")).replace('"', "")
    return "" if default in ("null", "[]", "{}") else f"`{default}`"


def config_keys() -> str:
    rows = (
        (f"`{name}`", _allowed_values(key), _default(key), key["description"])
        for name, key in _described_keys(SCHEMA)
    )
    return table(("Key", "Values", "Default", "Meaning"), rows)


def config_size_limits() -> str:
    return (
        f"The file, and each file that is embedded in it, may have up to "
        f"{yamlfile.MAX_BYTES // 1024} KiB, {yamlfile.MAX_DEPTH} levels of nesting and "
        f"{yamlfile.MAX_VALUES:,} values.\nWhatever a YAML alias expands to counts too."
    )


def nvidia_plugin_keys() -> str:
    rows = (
        (
            f"`{name}`",
            f"`{key['variable']}`" if "variable" in key else "",
            ("Ignored. " if "ignored" in key else "") + key["description"],
        )
        for name, key in _described_keys(plugin_config.SCHEMA)
    )
    return table(("Key", "Variable", "In gpunode"), rows)


def nvidia_chart_keys() -> str:
    rows = (
        (chart["title"], f"`{name}`", key["description"])
        for chart in helm.SCHEMAS.values()
        for name, key in _described_keys(chart)
        if "ignored" not in key
    )
    return table(("File", "Key", "In gpunode"), rows)


def gpunode_series() -> str:
    rows = (
        (f"`{metric.name}`", metric.kind, code_list(labels), metric.help)
        for metric, labels in CATALOGUE.items()
    )
    return table(("Series", "Type", "Labels", "Meaning"), rows)


def dcgm_series() -> str:
    rows = (
        (
            f"`{field.metric.name}`" + (" \\*" if field.is_default else ""),
            field.metric.kind,
            field.metric.help,
            code_list(field.aliases),
        )
        for field in FIELDS
    )
    return table(("Field", "Type", "Meaning", "Other names"), rows)


def amd_series() -> str:
    rows = (
        (f"`{name}`", code_list(labels.split()), meaning)
        for name, (meaning, labels) in SERIES.items()
        if not name.startswith("gpu_ecc_")
    )
    ecc_series = (
        "In addition, `gpu_ecc_KIND_BLOCK` counts errors. KIND is `correct`, `uncorrect` or "
        f"`deferred`. BLOCK is `total` or one of\n{code_list(BLOCKS)}."
    )
    return paragraphs([table(("Series", "Additional labels", "Meaning"), rows), ecc_series])


def _variable(name: str, option: Schema) -> Row:
    description = option["description"]
    # Ansible allows a description to be a list of paragraphs.
    text = description if isinstance(description, str) else " ".join(description)
    meaning = " ".join(text.split()).replace("<", "&lt;")
    if "choices" in option:
        meaning = f"{code_list(option['choices'], ' or ')}. {meaning}"
    return f"`{name}`", f"`{json.dumps(option['default'])}`", meaning


def role_variables() -> str:
    blocks = []
    for path in sorted(ROLES.glob("*/meta/argument_specs.yml")):
        role = path.parents[1].name
        spec = yaml.safe_load(path.read_text())["argument_specs"]["main"]
        rows = (_variable(name, option) for name, option in spec["options"].items())
        blocks += [
            f"## {role}",
            f"{spec['short_description']}. See its [README](../../roles/{role}/README.md).",
            table(("Variable", "Default", "Meaning"), rows),
        ]
    return paragraphs(blocks)
