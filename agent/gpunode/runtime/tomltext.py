"""Changes one value in TOML text, and no other line.

tomlkit reads and writes each statement, but is never handed the whole file to rewrite: it takes
a comment along with the table above it, and misplaces keys among dotted and scattered tables.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT, Table

from gpunode.runtime.trees import Key, Tree, differences, is_within, lookup, with_value
from gpunode.util.errors import GpunodeError

BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"
MARK = "  # added by gpunode"
MAY_END_A_VALUE = re.compile(r"""[]}]|\"\"\"|'''""")


class TomlError(GpunodeError):
    pass


@dataclass(frozen=True)
class _Statement:
    """A header (key == table), a key with its value, or a comment or blank line (no key)."""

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


@functools.lru_cache(maxsize=32)
def parse(text: str) -> Tree:
    """The result is shared between callers, as tomlkit is slow. Never change it in place."""
    try:
        return tomlkit.parse(text.removeprefix(BOM)).unwrap()
    except (TOMLKitError, ValueError, RecursionError) as error:
        raise TomlError(f"not valid TOML: {error}") from None


def spell(key: Key) -> str:
    return ".".join(tomlkit.key(name).as_string() for name in key)


def assign(text: str, key: Key, value: Any) -> str:
    """The text with `key` set to `value`, or without it if that is None."""
    tree = parse(text)
    old = lookup(tree, key)
    if old == value:
        return text
    if isinstance(old, dict) and value is not None:
        return assign(assign(text, key, None), key, value)

    for above in (key[:length] for length in range(1, len(key))):
        if not isinstance(lookup(tree, above), dict | None):
            raise TomlError(f"{spell(above)} is not a table")

    body = text.removeprefix(BOM)
    newline = "\r\n" if "\r\n" in body else "\n"
    with contextlib.suppress(TomlError, TOMLKitError):
        edited = "".join(_edited(list(_statements(body)), key, value, newline))
        if not differences(parse(edited), with_value(tree, key, value)):
            return text.removesuffix(body) + edited
    raise TomlError(f"{spell(key)} cannot be changed without disturbing what is around it")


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
    """None if the statement goes on in the next line."""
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
    texts = [each.text for each in statements]
    for index, each in enumerate(statements):
        holds_it = each.is_pair and is_within(key, each.key or ())
        if holds_it and (value is not None or each.key != key):
            texts[index] = _rewritten(each.text, key[len(each.table) :], value)
            return texts
    if value is None:
        return _without(statements, key)

    index, lines = _addition(statements, key, value)
    if index and not texts[index - 1].endswith("\n"):
        texts[index - 1] += newline
    return [*texts[:index], *(line + newline for line in lines), *texts[index:]]


def _rewritten(statement: str, key: Key, value: Any) -> str:
    """One statement, whose value is the key's own or an inline table on the way to it."""
    document = tomlkit.parse(statement)
    holder: Any = document
    while len(key) > 1 and key[0] in holder:
        holder, key = holder[key[0]], key[1:]
    old = holder.get(key[0])
    if value is None:
        del holder[key[0]]
    elif isinstance(old, list) and isinstance(value, list) and _is_thinned(old, value):
        # Item by item, which keeps the comments between them.
        for item in [item for item in old if item not in value]:
            old.remove(item)
    else:
        holder[key[0]] = _inline(with_value({}, key, value)[key[0]])
    return document.as_string()


def _is_thinned(old: list[Any], new: list[Any]) -> bool:
    return [item for item in old if item in new] == new


def _inline(value: Any) -> Any:
    if not isinstance(value, dict):
        return tomlkit.item(value)
    table = tomlkit.inline_table()
    table.update({name: _inline(each) for name, each in value.items()})
    return table


def _without(statements: list[_Statement], key: Key) -> list[str]:
    doomed = [each.key is not None and is_within(each.key, key) for each in statements]
    filled = {
        each.table
        for each, goes in zip(statements, doomed, strict=True)
        if each.is_pair and not goes
    }
    kept: list[str] = []
    for each, goes in zip(statements, doomed, strict=True):
        is_our_header = each.is_header and MARK in each.text and is_within(key, each.table)
        if not goes and not (is_our_header and each.table not in filled):
            kept.append(each.text)
        elif each.is_header and kept and kept[-1].isspace():
            kept.pop()
    return kept


def _addition(statements: list[_Statement], key: Key, value: Any) -> tuple[int, list[str]]:
    """Where a new key goes, and its lines. TOML lets a table be opened only once."""
    parent = key[:-1]
    if not parent and not isinstance(value, dict):
        return _top(statements), [_pair(key, value) + MARK]
    for index, each in enumerate(statements if not isinstance(value, dict) else ()):
        if each.is_header and each.key == parent:
            following = next((one for one in statements[index + 1 :] if one.key), each)
            indent = following.indent if following.is_pair else each.indent
            return index + 1, [indent + _pair(key[-1:], value) + MARK]
        if each.is_pair and len(each.table) < len(parent) and is_within(each.key or (), parent):
            return index + 1, [each.indent + _pair(key[len(each.table) :], value) + MARK]
    lines = _section(key, value) if isinstance(value, dict) else _section(parent, {key[-1]: value})
    return len(statements), list(lines)[0 if statements else 1 :]


def _top(statements: list[_Statement]) -> int:
    """Above the first statement and the comment that belongs to it."""
    index = next((index for index, each in enumerate(statements) if each.key), None)
    if index is None:
        return len(statements)
    while index and not statements[index - 1].text.isspace():
        index -= 1
    return index


def _section(key: Key, table: Tree) -> Iterator[str]:
    yield ""
    yield f"[{spell(key)}]{MARK}"
    subtables = {name: value for name, value in table.items() if isinstance(value, dict)}
    yield from (f"  {_pair((name,), table[name])}" for name in table if name not in subtables)
    for name, subtable in subtables.items():
        yield from _section((*key, name), subtable)


def _pair(key: Key, value: Any) -> str:
    return f"{spell(key)} = {_inline(value).as_string()}"
