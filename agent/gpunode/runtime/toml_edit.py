"""Changes one value in TOML text, and leaves every other line as it is.

tomlkit reads and writes single statements here, but never rewrites the whole file. It would move a
comment along with the table above it, and misplace keys among dotted and scattered tables.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT, Table

from gpunode.runtime.toml_read import (
    BOM,
    Key,
    TomlError,
    Tree,
    differences,
    dotted,
    is_within,
    lookup,
    parse,
    with_value,
)

MARK = "  # added by gpunode"
MAY_END_A_VALUE = re.compile(r"""[]}]|\"\"\"|'''""")


@dataclass(frozen=True)
class _Statement:
    """A table header, a key with its value, or a comment or blank line.

    A header's `key` equals its `table`. A comment or a blank line has no key.
    """

    text: str
    table: Key
    key: Key | None

    @property
    def is_header(self) -> bool:
        return self.key == self.table

    @property
    def is_pair(self) -> bool:
        return self.key is not None and not self.is_header

    @property
    def indent(self) -> str:
        return self.text[: len(self.text) - len(self.text.lstrip(" \t"))]


def assign(text: str, key: Key, value: Any) -> str:
    """Returns the text with `key` set to `value`, or removed if that is None."""
    tree = parse(text)
    old = lookup(tree, key)
    if old == value:
        return text
    if isinstance(old, dict) and value is not None:
        return assign(assign(text, key, None), key, value)

    for parent in (key[:length] for length in range(1, len(key))):
        if not isinstance(lookup(tree, parent), dict | None):
            raise TomlError(f"{dotted(parent)} is not a table")

    body = text.removeprefix(BOM)
    newline = "\r\n" if "\r\n" in body else "\n"
    with contextlib.suppress(TomlError, TOMLKitError):
        edited = "".join(_edited(list(_statements(body)), key, value, newline))
        if not differences(parse(edited), with_value(tree, key, value)):
            return text.removesuffix(body) + edited
    raise TomlError(f"{dotted(key)} cannot be changed without affecting other settings")


def _statements(text: str) -> Iterator[_Statement]:
    table: Key = ()
    unfinished = ""
    for line in re.findall(r"[^\n]*\n|[^\n]+", text):
        if not unfinished and line.strip()[:1] in ("", "#"):
            yield _Statement(line, table, None)
            continue
        may_be_whole = not unfinished or MAY_END_A_VALUE.search(line)
        unfinished += line
        key = _key_of(unfinished) if may_be_whole else None
        if key is not None:
            is_header = unfinished.lstrip().startswith("[")
            table = key if is_header else table
            yield _Statement(unfinished, table, key if is_header else (*table, *key))
            unfinished = ""


def _key_of(statement: str) -> Key | None:
    """Returns a statement's key, or None if the statement continues on the next line."""
    try:
        item: Any = tomlkit.parse(statement)
    except TOMLKitError:
        return None
    key: Key = ()
    while not key or (isinstance(item, Table) and item):
        name, item = next(iter(item.items()))
        key, item = (*key, name), item[0] if isinstance(item, AoT) else item
    return key


def _edited(statements: list[_Statement], key: Key, value: Any, newline: str) -> list[str]:
    texts = [statement.text for statement in statements]
    for index, statement in enumerate(statements):
        contains_key = statement.is_pair and is_within(key, statement.key or ())
        if contains_key and (value is not None or statement.key != key):
            texts[index] = _rewritten(statement.text, key[len(statement.table) :], value)
            return texts
    if value is None:
        return _without_key(statements, key)

    index, lines = _addition(statements, key, value)
    if index and not texts[index - 1].endswith("\n"):
        texts[index - 1] += newline
    return [*texts[:index], *(line + newline for line in lines), *texts[index:]]


def _rewritten(statement: str, key: Key, value: Any) -> str:
    """Returns one statement with the key changed. The key may lie within an inline table."""
    document = tomlkit.parse(statement)
    table: Any = document
    while len(key) > 1 and key[0] in table:
        table, key = table[key[0]], key[1:]
    old = table.get(key[0])
    if value is None:
        del table[key[0]]
    elif isinstance(old, list) and isinstance(value, list) and _only_drops_items(old, value):
        # Removing the items one by one keeps the comments between them.
        for item in [item for item in old if item not in value]:
            old.remove(item)
    else:
        table[key[0]] = _inline(with_value({}, key, value)[key[0]])
    return document.as_string()


def _only_drops_items(old: list[Any], new: list[Any]) -> bool:
    return [item for item in old if item in new] == new


def _inline(value: Any) -> Any:
    if not isinstance(value, dict):
        return tomlkit.item(value)
    table = tomlkit.inline_table()
    table.update({name: _inline(item) for name, item in value.items()})
    return table


def _without_key(statements: list[_Statement], key: Key) -> list[str]:
    """Returns the statements without a key, or any header of ours that this leaves empty."""
    removed = [
        statement.key is not None and is_within(statement.key, key) for statement in statements
    ]
    tables_in_use = {
        statement.table
        for statement, is_removed in zip(statements, removed, strict=True)
        if statement.is_pair and not is_removed
    }
    kept: list[str] = []
    for statement, is_removed in zip(statements, removed, strict=True):
        is_our_header = (
            statement.is_header and MARK in statement.text and is_within(key, statement.table)
        )
        if not is_removed and not (is_our_header and statement.table not in tables_in_use):
            kept.append(statement.text)
        elif statement.is_header and kept and kept[-1].isspace():
            kept.pop()
    return kept


def _addition(statements: list[_Statement], key: Key, value: Any) -> tuple[int, list[str]]:
    """Returns the index at which to insert a new key, and its lines.

    The key joins its table if that is already in the file, since TOML lets a table be opened only
    once.
    """
    parent = key[:-1]
    if not parent and not isinstance(value, dict):
        return _top_index(statements), [_pair(key, value) + MARK]
    for index, statement in enumerate(statements if not isinstance(value, dict) else ()):
        if statement.is_header and statement.key == parent:
            following = next((later for later in statements[index + 1 :] if later.key), statement)
            indent = following.indent if following.is_pair else statement.indent
            return index + 1, [indent + _pair(key[-1:], value) + MARK]
        if (
            statement.is_pair
            and len(statement.table) < len(parent)
            and is_within(statement.key or (), parent)
        ):
            return index + 1, [statement.indent + _pair(key[len(statement.table) :], value) + MARK]
    lines = _section(key, value) if isinstance(value, dict) else _section(parent, {key[-1]: value})
    return len(statements), list(lines)[0 if statements else 1 :]


def _top_index(statements: list[_Statement]) -> int:
    """Returns the index just above the first statement and the comment that belongs to it."""
    index = next((index for index, statement in enumerate(statements) if statement.key), None)
    if index is None:
        return len(statements)
    while index and not statements[index - 1].text.isspace():
        index -= 1
    return index


def _section(key: Key, table: Tree) -> Iterator[str]:
    yield ""
    yield f"[{dotted(key)}]{MARK}"
    subtables = {name: value for name, value in table.items() if isinstance(value, dict)}
    yield from (f"  {_pair((name,), table[name])}" for name in table if name not in subtables)
    for name, subtable in subtables.items():
        yield from _section((*key, name), subtable)


def _pair(key: Key, value: Any) -> str:
    return f"{dotted(key)} = {_inline(value).as_string()}"
