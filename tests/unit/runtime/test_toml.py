"""Editing one value in TOML text, checked on generated documents with an independent parser."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpunode.host.originals import Original
from gpunode.runtime.ownership import without_our_settings
from gpunode.runtime.toml_edit import assign
from gpunode.runtime.toml_read import TomlError
from helpers.runtime_host import read_toml

NAMES = st.sampled_from(["a", "b", "io.x", "runc"])
SCALARS = st.one_of(
    st.booleans(),
    st.integers(2, 9),
    st.sampled_from(["", "# no comment", "[no.table]", 'q"\\', "two\nlines", "é"]),
    st.lists(st.sampled_from(["x", "]", "y"]), max_size=3),
)
TREES = st.recursive(
    st.dictionaries(NAMES, SCALARS, max_size=2),
    lambda trees: st.dictionaries(NAMES, trees | SCALARS, min_size=1, max_size=3),
    max_leaves=5,
)


def dotted(key):
    return ".".join(f'"{name}"' if "." in name else name for name in key)


def inline(value):
    if isinstance(value, dict):
        pairs = (f"{dotted([name])} = {inline(item)}" for name, item in value.items())
        return "{ " + ", ".join(pairs) + " }"
    return json.dumps(value)


def pairs_of(draw, key, value):
    if isinstance(value, dict) and value and draw(st.booleans()):
        return [line for name in value for line in pairs_of(draw, (*key, name), value[name])]
    if isinstance(value, list) and draw(st.booleans()):
        return [f"{dotted(key)} = [", *(f"  {inline(item)}," for item in value), "]"]
    if value == "two\nlines":
        return [f'{dotted(key)} = """two\\n\\', '  lines"""']
    return [f"{dotted(key)} = {inline(value)}"]


def sections_of(draw, key, table):
    headed = [name for name in table if isinstance(table[name], dict) and draw(st.booleans())]
    lines = [
        line
        for name in table
        if name not in headed
        for line in pairs_of(draw, (name,), table[name])
    ]
    is_implied = not key or (headed and not lines and draw(st.booleans()))
    own = lines if is_implied else ["", f"# on {dotted(key)}", f"[{dotted(key)}]", *lines]
    return [
        own,
        *(section for name in headed for section in sections_of(draw, (*key, name), table[name])),
    ]


@st.composite
def documents(draw):
    """Generates TOML with headers in any order, dotted keys, inline tables and any line ending."""
    top, *sections = sections_of(draw, (), draw(TREES))
    lines = [
        "# at the top",
        *top,
        *(line for section in draw(st.permutations(sections)) for line in section),
    ]
    newline = draw(st.sampled_from(["\n", "\r\n"]))
    start, end = draw(st.sampled_from(["", "\ufeff"])), draw(st.sampled_from(["", newline]))
    return start + newline.join(lines) + end


def with_value(tree, key, value):
    """Returns a copy with the key set, or None if a parent of the key is not a table."""
    tree = table = copy.deepcopy(tree)
    for name in key[:-1]:
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            return None
    table[key[-1]] = value
    return tree


def pruned(tree):
    tables = {
        name: pruned(value) if isinstance(value, dict) else value for name, value in tree.items()
    }
    return {name: value for name, value in tables.items() if value not in ({}, None)}


def comments(text):
    return [line for line in text.lstrip("\ufeff").splitlines() if line.startswith("#")]


@settings(max_examples=300)
@given(documents(), st.lists(NAMES, min_size=1, max_size=4), st.none() | SCALARS | TREES)
def test_one_value_changes_and_the_rest_survives(text, key, value):
    expected = with_value(read_toml(text), key, value)
    if expected is None:
        return
    edited = assign(text, tuple(key), value)
    assert pruned(read_toml(edited)) == pruned(expected)
    assert comments(edited) == comments(text)
    assert edited.startswith("\ufeff") == text.startswith("\ufeff")
    if "\r\n" in text:
        assert "\n" not in edited.replace("\r\n", "")


@settings(max_examples=100)
@given(documents(), st.lists(NAMES, max_size=2), st.lists(NAMES, max_size=2))
def test_removing_our_settings_keeps_the_edits_of_others(text, our_table, their_table):
    ours, theirs = (*our_table, "runtimes", "nvidia"), (*their_table, "theirs")
    expected = with_value(read_toml(text), theirs, 7)
    if expected is None or with_value(read_toml(text), ours, 0) is None:
        return
    written = assign(text, ours, {"type": "x", "options": {"on": True}})
    edited = assign(written, theirs, 7) + "\n# their remark\n"
    restored = without_our_settings(Original(text, written, []), edited)
    assert pruned(read_toml(restored)) == pruned(expected)
    assert comments(restored) == [*comments(text), "# their remark"]


def test_a_key_joins_its_table_in_that_tables_style():
    text = "[a]\n    x = 1 # why\n\n# about b\n[b]\n"
    assert assign(text, ("a", "y"), True) == (
        "[a]\n    y = true  # added by gpunode\n    x = 1 # why\n\n# about b\n[b]\n"
    )
    assert assign(text, ("a", "x"), 2) == text.replace("1", "2")


def test_comments_within_a_list_survive_the_removal_of_an_item():
    text = 'off = [\n  "zfs", # slow\n  "cri",\n]\n'
    assert assign(text, ("off",), ["zfs"]) == 'off = [\n  "zfs", # slow\n]\n'


@pytest.mark.parametrize("text", ["a = 1\n", "[[a]]\nx = 1\n", "[a\n"])
def test_what_cannot_be_edited_is_refused(text):
    with pytest.raises(TomlError):
        assign(text, ("a", "b"), True)
