"""Reads a Kubernetes ConfigMap, and the YAML files that are embedded in one as strings."""

from typing import Any, NamedTuple

import yaml

from gpunode.config.schema_reader import SchemaReader
from gpunode.config.yaml_nodes import make_mapping, non_empty
from gpunode.util.yamlfile import (
    SECOND_DOCUMENT,
    FileError,
    line_of,
    lines_before_text,
    parse_documents,
)

METADATA = {
    "type": "object",
    "properties": {"name": {"type": "string"}},
    "unneeded": [
        *("annotations", "creationTimestamp", "deletionGracePeriodSeconds", "deletionTimestamp"),
        *("finalizers", "generateName", "generation", "labels", "managedFields", "namespace"),
        *("ownerReferences", "resourceVersion", "selfLink", "uid"),
    ],
}
CONFIG_MAP = {
    "type": "object",
    "properties": {
        "data": {"type": "object", "additionalProperties": {"type": ["object", "string", "null"]}},
        "metadata": METADATA,
    },
    "unneeded": ["apiVersion", "kind", "immutable"],
    "unused": ["binaryData"],
}


class ConfigMap(NamedTuple):
    """A ConfigMap's name, if it has one, and the entries of its `data`."""

    name: str | None
    files: dict[str, yaml.Node]


def read_config_map(
    node: yaml.Node, reader: SchemaReader, file_keys: tuple[str, ...] = ()
) -> ConfigMap:
    """Reads a ConfigMap. `file_keys` belong in its files, and are an error outside them."""
    misplaced_keys = [f"data.NAME.{key}" for key in file_keys]
    document = reader.for_go_program(CONFIG_MAP, other_keys=misplaced_keys).read_document(
        node, CONFIG_MAP
    )
    return ConfigMap(document.get("metadata", {}).get("name"), document.get("data", {}))


def only_file(node: yaml.Node, reader: SchemaReader) -> yaml.ScalarNode:
    """Returns the text of a ConfigMap that must hold exactly one file."""
    files: list[Any] = [*read_config_map(node, reader).files.values()]
    if len(files) != 1 or not isinstance(files[0], yaml.ScalarNode):
        raise FileError(f"{reader.path}: the ConfigMap must have exactly one file under `data`")
    return files[0]


def embedded_documents(text: yaml.ScalarNode, reader: SchemaReader) -> list[yaml.Node]:
    """Returns the YAML documents in a string, with the line numbers of the enclosing file."""
    return list(parse_documents(text.value, reader.path, lines_before_text(text)))


def select_document(
    documents: list[yaml.Node], reader: SchemaReader, *, ignore_rest: bool
) -> yaml.Node:
    """Returns the one document of a file that is used.

    With `ignore_rest`, later documents get a warning, because NVIDIA's programs read only the
    first. Otherwise a second document is an error.
    """
    filled = non_empty(documents)
    if ignore_rest and filled and filled[0] is not documents[0]:
        cause = "NVIDIA's programs read only the empty document above this one; remove a `---`"
        raise FileError(f"{reader.path}:{line_of(filled[0])}: {cause}")
    if len(filled) > 1 and not ignore_rest:
        raise FileError(f"{reader.path}:{line_of(filled[1])}: {SECOND_DOCUMENT}")
    for document in filled[1:]:
        reader.add_warning(document, "", "this document is ignored, because only the first is read")
    return filled[0] if filled else make_mapping({})
