"""YAML as sigs.k8s.io/yaml reads it for kubelet, kubectl, Helm and NVIDIA's programs.

It differs from PyYAML in which scalars are numbers and booleans, and in that the last entry for a
key wins, even where `<<` merges that entry in. Only the first document of a file is read.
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
    """The first document of a file that belongs to another program, which is not ours to judge.

    Kubelet gives JSON to a JSON parser, which takes escapes that YAML has no notation for.
    """
    try:
        return _node_of(json.loads(data.decode()))
    except (ValueError, RecursionError):
        return next(parse_documents(data, path, check_spaces=False), None)


def _node_of(value: Any, depth: int = 0) -> yaml.Node:
    """The node for a value from JSON. It has no line number."""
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
    """A mapping's keys and values in the order in which they are set, with `<<` expanded."""
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if sources := merged_mappings(key, value):
            for source in reversed(sources):
                yield from entries(source)
        else:
            yield key, value


def merged_mappings(key: yaml.Node, value: yaml.Node) -> list[yaml.MappingNode]:
    """The mappings that a `<<` entry merges in, the strongest first. Empty for any other entry."""
    sources: list[Any] = value.value if isinstance(value, yaml.SequenceNode) else [value]
    is_merge = key.tag == MERGE_TAG and all(isinstance(s, yaml.MappingNode) for s in sources)
    return sources if is_merge else []


def scalar(node: yaml.ScalarNode) -> bool | int | float | str | None:
    """A scalar's value. A whole number is an int however it is written, as it is in Go's JSON."""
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


def plain(node: yaml.Node | None) -> Any:
    """A node as dicts, lists and scalars."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): plain(value) for key, value in entries(node)}
    if isinstance(node, yaml.SequenceNode):
        return [plain(item) for item in node.value]
    return scalar(node) if isinstance(node, yaml.ScalarNode) else None
