"""Builds and inspects YAML mapping nodes, which keep their line numbers for messages."""

from collections.abc import Callable, Mapping
from typing import Any

import yaml

from gpunode.util import goyaml
from gpunode.util.yamlfile import is_null


def make_mapping(tree: Mapping[str, Any], position: yaml.Node | None = None) -> yaml.MappingNode:
    """Returns a mapping node for a tree of dicts whose leaves are nodes from a file.

    Messages about the new mapping itself get the line number of `position`.
    """
    pairs = []
    for name, value in tree.items():
        node = value if isinstance(value, yaml.Node) else make_mapping(value, position)
        pairs.append((yaml.ScalarNode("", name, node.start_mark), node))
    return yaml.MappingNode("", pairs, position.start_mark if position else None)


def children(node: yaml.Node | None) -> dict[str, yaml.Node]:
    """Returns a mapping's values by key, unvalidated. Any other node has no children."""
    return {str(key.value): value for key, value in goyaml.entries(node)}


def filter_keys(node: yaml.MappingNode, keep: Callable[[str], bool]) -> yaml.MappingNode:
    """Returns the mapping with only the keys that `keep` accepts, including those from `<<`."""
    pairs = []
    for key, value in node.value:
        if sources := goyaml.merged_mappings(key, value):
            pairs.append(
                (key, yaml.SequenceNode("", [filter_keys(source, keep) for source in sources]))
            )
        elif keep(str(key.value)):
            pairs.append((key, value))
    return yaml.MappingNode(node.tag, pairs, node.start_mark)


def non_empty(documents: list[yaml.Node]) -> list[yaml.Node]:
    return [document for document in documents if not is_null(document)]
