"""Reads YAML as sigs.k8s.io/yaml does for kubelet, kubectl, Helm and NVIDIA's programs.

That library differs from PyYAML in which scalars are numbers and booleans. The last entry for a key
wins, even if `<<` merges that entry in. Only the first document of a file is read.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from gpunode.util.yamlfile import MAX_DEPTH, MERGE_TAG, NULL_TAG, TOO_DEEP, is_null, parse_documents

BOOLEANS = {
    spelling: value
    for words, value in (("y yes true on", True), ("n no false off", False))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
INTEGER = re.compile(r"([-+]?)(0x[0-9a-f]{1,16}|0o[0-7]{1,22}|0b[01]{1,64}|0[0-7]{0,22})", re.I)
DECIMAL = re.compile(r"[-+]?(\.[0-9]{1,20}|[0-9]{1,20}(\.[0-9]{0,20})?)(e[-+]?[0-9]{1,2})?", re.I)


def first_document(data: bytes, path: Path) -> yaml.Node | None:
    """Returns the first document of another program's file, without gpunode's stricter checks.

    JSON is tried first, because kubelet parses JSON with a JSON parser, which accepts escapes that
    YAML does not.
    """
    try:
        return _node_of(json.loads(data.decode()))
    except (ValueError, RecursionError):
        return next(parse_documents(data, path, check_spaces=False), None)


def _node_of(value: Any, depth: int = 0) -> yaml.Node:
    """Returns the YAML node for a value from JSON. The node has no line number."""
    if isinstance(value, str):
        return yaml.ScalarNode("", value, style='"')
    if not isinstance(value, dict | list):
        return yaml.ScalarNode(NULL_TAG if value is None else "", json.dumps(value))
    if depth >= MAX_DEPTH:
        raise RecursionError(TOO_DEEP)
    if isinstance(value, list):
        return yaml.SequenceNode("", [_node_of(item, depth + 1) for item in value])
    pairs = [(_node_of(key), _node_of(item, depth + 1)) for key, item in value.items()]
    return yaml.MappingNode("", pairs)


def entries(node: yaml.Node | None) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    """Yields a mapping's keys and values in the order in which Go sets them, with `<<` expanded."""
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if sources := merged_mappings(key, value):
            for source in reversed(sources):
                yield from entries(source)
        else:
            yield key, value


def merged_mappings(key: yaml.Node, value: yaml.Node) -> list[yaml.MappingNode]:
    """Returns the mappings that a `<<` entry merges in, or [] for any other entry.

    An earlier mapping takes precedence over a later one.
    """
    sources: list[Any] = value.value if isinstance(value, yaml.SequenceNode) else [value]
    is_merge = key.tag == MERGE_TAG and all(
        isinstance(source, yaml.MappingNode) for source in sources
    )
    return sources if is_merge else []


def scalar(node: yaml.ScalarNode) -> bool | int | float | str | None:
    """Returns a scalar's value. As in Go's JSON, a whole number is an int however it is written."""
    text: str = node.value
    if is_null(node):
        return None
    if node.style:
        return text
    digits = text if text.startswith("_") else text.replace("_", "")
    if found := INTEGER.fullmatch(digits):
        return int(digits, 8 if found[2].isdigit() else 0)
    if DECIMAL.fullmatch(digits):
        return int(float(digits)) if float(digits).is_integer() else float(digits)
    return BOOLEANS.get(text, text)


def to_python(node: yaml.Node | None) -> Any:
    """Returns a node's value as dicts, lists and scalars."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): to_python(value) for key, value in entries(node)}
    if isinstance(node, yaml.SequenceNode):
        return [to_python(item) for item in node.value]
    return scalar(node) if isinstance(node, yaml.ScalarNode) else None
