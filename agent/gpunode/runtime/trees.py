"""Nested tables, addressed by key path. TOML has no null, so None stands for an absent value."""

from collections.abc import Iterator
from typing import Any

Key = tuple[str, ...]
Tree = dict[str, Any]


def lookup(tree: Any, key: Key) -> Any:
    for name in key:
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def table_at(tree: Tree, key: Key) -> Tree:
    value = lookup(tree, key)
    return value if isinstance(value, dict) else {}


def with_value(tree: Tree, key: Key, value: Any) -> Tree:
    name, rest = key[0], key[1:]
    if rest:
        value = with_value(table_at(tree, (name,)), rest, value)
    return {each: held for each, held in {**tree, name: value}.items() if held is not None}


def leaves(tree: Tree, above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, (*above, name))
        else:
            yield (*above, name), value


def without_zeros(tree: Tree) -> Tree:
    """To Go, a field that is false, 0 or empty is the same as one that was never written."""
    pruned = {
        name: without_zeros(value) if isinstance(value, dict) else value
        for name, value in tree.items()
    }
    return {name: value for name, value in pruned.items() if value}


def differences(one: Tree, other: Tree) -> list[Key]:
    left, right = dict(leaves(one)), dict(leaves(other))
    return [key for key in {**left, **right} if left.get(key) != right.get(key)]


def is_within(key: Key, table: Key) -> bool:
    return key[: len(table)] == table
