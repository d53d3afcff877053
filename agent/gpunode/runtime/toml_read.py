"""Reads a runtime's TOML files into trees of nested tables, which are addressed by key path.

TOML has no null, so None always stands for an absent value.
"""

import contextlib
import functools
import stat
from collections.abc import Iterator
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from gpunode.util.errors import GpunodeError
from gpunode.util.files import read_exactly
from gpunode.util.root import Root

Key = tuple[str, ...]
Tree = dict[str, Any]

BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"
MAX_BYTES = 512 * 1024


class ConfigError(GpunodeError):
    """The runtime's configuration is broken, or cannot be changed safely."""


class TomlError(GpunodeError):
    """A text is not valid TOML, or cannot be edited as asked."""


@contextlib.contextmanager
def errors_in(path: str) -> Iterator[None]:
    """Turns a TomlError into a ConfigError that names the file."""
    try:
        yield
    except TomlError as error:
        raise ConfigError(f"{path}: {error}") from None


def read_config(root: Root, path: str) -> str | None:
    """Returns a file's exact text, or None if it is absent. Refuses a special or huge file."""
    try:
        status = root.path(path).stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise ConfigError(f"{path} is not a regular file")
    if status.st_size > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB")
    return read_exactly(root.path(path))


@functools.lru_cache(maxsize=32)
def parse(text: str) -> Tree:
    """Parses TOML. The result is cached because tomlkit is slow, so never change it in place."""
    try:
        return tomlkit.parse(text.removeprefix(BOM)).unwrap()
    except (TOMLKitError, ValueError, RecursionError) as error:
        raise TomlError(f"not valid TOML: {error}") from None


def dotted(key: Key) -> str:
    """Returns the key as TOML writes it, with dots and any quotes that it needs."""
    return ".".join(tomlkit.key(name).as_string() for name in key)


def lookup(tree: Any, key: Key) -> Any:
    for name in key:
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def table_at(tree: Tree, key: Key) -> Tree:
    value = lookup(tree, key)
    return value if isinstance(value, dict) else {}


def with_value(tree: Tree, key: Key, value: Any) -> Tree:
    """Returns a copy of the tree with `key` set to `value`, or removed if that is None."""
    name, rest = key[0], key[1:]
    if rest:
        value = with_value(table_at(tree, (name,)), rest, value)
    return {entry: item for entry, item in {**tree, name: value}.items() if item is not None}


def leaves(tree: Tree, prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yields the key and the value of everything in the tree that is not a table."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def without_zeros(tree: Tree) -> Tree:
    """Returns the tree without false, zero or empty values, which Go treats as never written."""
    pruned = {
        name: without_zeros(value) if isinstance(value, dict) else value
        for name, value in tree.items()
    }
    return {name: value for name, value in pruned.items() if value}


def differences(first: Tree, second: Tree) -> list[Key]:
    left, right = dict(leaves(first)), dict(leaves(second))
    return [key for key in {**left, **right} if left.get(key) != right.get(key)]


def is_within(key: Key, table: Key) -> bool:
    """Whether `key` is `table` itself or lies below it."""
    return key[: len(table)] == table
