"""Reads a Kubernetes ConfigMap, and the files that are written inside a YAML file."""

from typing import Any, NamedTuple

import yaml

from gpunode.config.document import Reader, mapping_of
from gpunode.util.yamlfile import FileError, is_null, line_of, lines_before_text, parse_documents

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
    name: str | None
    files: dict[str, yaml.Node]


def read_config_map(node: yaml.Node, reader: Reader, file_keys: tuple[str, ...] = ()) -> ConfigMap:
    """`file_keys` are the keys of the files inside, which are a mistake anywhere else."""
    elsewhere = [f"data.NAME.{key}" for key in file_keys]
    document = reader.like_go(CONFIG_MAP, elsewhere=elsewhere).read_document(node, CONFIG_MAP)
    return ConfigMap(document.get("metadata", {}).get("name"), document.get("data", {}))


def only_file(node: yaml.Node, reader: Reader) -> yaml.ScalarNode:
    """The text of a ConfigMap that must hold exactly one file."""
    files: list[Any] = [*read_config_map(node, reader).files.values()]
    if len(files) != 1 or not isinstance(files[0], yaml.ScalarNode):
        raise FileError(f"{reader.path}: expected one file under the ConfigMap's `data`")
    return files[0]


def documents_in(text: yaml.ScalarNode, reader: Reader) -> list[yaml.Node]:
    """The YAML documents in a string, with the line numbers of the file around it."""
    return list(parse_documents(text.value, reader.path, lines_before_text(text)))


def first_of(documents: list[yaml.Node], reader: Reader, *, ignore_rest: bool) -> yaml.Node:
    """The document that counts. NVIDIA's programs read the first and `ignore_rest`."""
    filled = [each for each in documents if not is_null(each)]
    if ignore_rest and filled and filled[0] is not documents[0]:
        cause = "NVIDIA reads only the empty document above this one; remove a `---`"
        raise FileError(f"{reader.path}:{line_of(filled[0])}: {cause}")
    if len(filled) > 1 and not ignore_rest:
        raise FileError(f"{reader.path}:{line_of(filled[1])}: a second document; keep only one")
    for document in filled[1:]:
        reader.warn(document, "", "this document is ignored: NVIDIA reads only the first")
    return filled[0] if filled else mapping_of({})
