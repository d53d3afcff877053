"""Prints configuration.md from the schema."""

import json
from collections.abc import Iterator
from typing import Any

from gpunode.config.reading import SCHEMA
from gpunode.util import yamlfile

INTRODUCTION = f"""\
# Configuration

`make docs` generates this page from the schema, which `gpunode config schema` prints.
[examples.md](examples.md) has whole files. NVIDIA's are [read too](compatibility.md).

`/etc/gpunode/config.yaml` is optional, and so is each key. `systemctl reload gpunode` applies it. A
bad file changes nothing at a reload. At a start it is fatal, because the defaults might not be what
you meant; systemd tries again until the file is corrected. The exception is a file that
[an upgrade made invalid](roles.md#a-configuration-that-the-new-version-refuses).

YAML and JSON are read, in UTF-8 or in UTF-16 with a byte order mark, and with any line ends. A tab
may follow a colon or indent JSON. Another encoding, a tab that begins a line of YAML, or a no-break
space in place of an ordinary one is an error that names the line. So is an unknown key, and
JSON's pair of escapes for an emoji: write the character itself.

A key with no value counts as left out, except where that would select or allow more. An empty
`metrics.tls.client_ca`, `pools[].exclude` or selector of a pool is an error.

A list of one value needs no brackets.
A file, and each file within it, may have up to {yamlfile.MAX_BYTES // 1024} KiB, \
{yamlfile.MAX_DEPTH} levels and {yamlfile.MAX_VALUES:,} values,
counting what aliases expand to.

| Key | Values | Default | Meaning |
|---|---|---|---|"""


def values(schema: dict[str, Any]) -> str:
    if schema["type"] == "array":
        limit = f"up to {schema['maxItems']}" if "maxItems" in schema else "list"
        items = values(schema["items"])
        return f"{limit} of: {items}" if items else limit
    if "enum" in schema:
        return ", ".join(f"`{each}`" for each in schema["enum"])
    if "minimum" in schema:
        return f"{schema['minimum']} " + (
            f"to {schema['maximum']}" if "maximum" in schema else "up"
        )
    if "maxProperties" in schema:
        return f"up to {schema['maxProperties']}"
    if "examples" in schema and "default" not in schema:
        return f"like `{schema['examples'][0]}`"
    return {"boolean": "yes or no", "object": ""}.get(str(schema["type"]), "text")


def rows(schema: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, child in schema.get("properties", {}).items():
        if "description" in child:
            default = json.dumps(child.get("default")).replace('"', "")
            shown = "" if default in ("null", "[]", "{}") else f"`{default}`"
            yield f"| `{prefix}{name}` | {values(child)} | {shown} | {child['description']} |"
        yield from rows(child, f"{prefix}{name}.")
        yield from rows(child.get("items", {}), f"{prefix}{name}[].")


print(INTRODUCTION, *rows(SCHEMA), sep="\n")
