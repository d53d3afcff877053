"""Turns a YAML file into plain data under a JSON Schema, naming every mistake with its line.

The schema, not YAML's guesswork, decides each value's type: `"5"` is a number where a number
is wanted, and `name: 0123` or `name: no` stays the text that was typed.

Any schema may have these keywords of ours:
- `restricts` marks a key that must not be empty, because its absence selects or allows more.
- `network` marks text that must be an IP address or a CIDR range.

The schemas of NVIDIA's formats have four more:
- `ignored` marks a key without effect here, and lists the values that need no warning.
- `unused` lists a section's other real keys. Each gets a warning, and is never a near miss.
- `unneeded` lists real keys that need no warning.
- `anyCase` marks a section whose keys NVIDIA's program takes in upper or lower case.
"""

import copy
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import fastjsonschema
import yaml

from gpunode.config import spelling
from gpunode.config.spelling import join
from gpunode.util import goyaml
from gpunode.util.networks import parse_network
from gpunode.util.text import printable
from gpunode.util.yamlfile import FileError, is_null, line_of, parse_yaml, read_bytes

Schema = Mapping[str, Any]
Entries = dict[str, tuple[yaml.Node, yaml.Node]]
MAX_MISTAKES_SHOWN = 20
# Looking for what each one might mean takes time.
MAX_UNKNOWN_KEYS = 1000
UNUSED = "ignored: it means nothing on a host"


def load_document(path: Path, schema: Schema) -> dict[str, Any]:
    node = parse_yaml(read_bytes(path), path) or mapping_of({})
    return Reader(path, schema).read_document(node, schema)


def mapping_of(tree: Mapping[str, Any], place: yaml.Node | None = None) -> yaml.MappingNode:
    """A mapping that is not in the file, of values that are."""
    pairs = []
    for name, value in tree.items():
        node = value if isinstance(value, yaml.Node) else mapping_of(value, place)
        pairs.append((yaml.ScalarNode("", name, node.start_mark), node))
    return yaml.MappingNode("", pairs, place.start_mark if place else None)


def children(node: yaml.Node | None) -> dict[str, yaml.Node]:
    """A mapping's values by key, unchecked. Empty for anything else."""
    return {str(key.value): value for key, value in goyaml.entries(node)}


def filtered(node: yaml.MappingNode, keep: Callable[[str], bool]) -> yaml.MappingNode:
    """The mapping with only some of its keys, among those that it merges in too."""
    pairs = []
    for key, value in node.value:
        if sources := goyaml.merged_mappings(key, value):
            pairs.append((key, yaml.SequenceNode("", [filtered(each, keep) for each in sources])))
        elif keep(str(key.value)):
            pairs.append((key, value))
    return yaml.MappingNode(node.tag, pairs, node.start_mark)


class Reader:
    """Reads the nodes of one file, and collects its mistakes and warnings.

    A value that may be a collection or not is left as its node, for the caller to read.
    """

    def __init__(self, path: Path, schema: Schema, other_keys: Iterable[str] = ()) -> None:
        """`other_keys` may also stand at the top of the file, and are only ever suggested."""
        self.path = path
        self.own_keys = tuple(spelling.paths_of(schema))
        self._known_keys: spelling.Keys = self.own_keys, tuple(other_keys)
        self._mistakes: set[tuple[int, str]] = set()
        self._warnings: set[tuple[int, str]] = set()
        self._unknown_keys: list[str] = []
        self._is_like_go = self._allows_unknown = False

    def like_go(
        self, schema: Schema, *, allow_unknown: bool = True, elsewhere: Iterable[str] = ()
    ) -> "Reader":
        """A reader for a part of the same file that a Go program owns, such as NVIDIA's plugin.

        With `allow_unknown`, an unknown key is a mistake only if it is a near miss of one of the
        schema's or of those `elsewhere`. Others may come from a later release, and get a warning,
        except in a section that has `additionalProperties: false`.
        """
        reader = copy.copy(self)
        reader._is_like_go, reader._allows_unknown = True, allow_unknown
        reader._known_keys = tuple(spelling.paths_of(schema)), tuple(elsewhere)
        return reader

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(self._lines(self._warnings))

    def raise_mistakes(self) -> None:
        if self._mistakes:
            raise FileError("\n".join(self._lines(self._mistakes)[:MAX_MISTAKES_SHOWN]))

    def refuse(self, node: yaml.Node, key: str, reason: str) -> None:
        self._mistakes.add((line_of(node), f"{_shorten(key)}: {reason}" if key else reason))

    def warn(self, node: yaml.Node, key: str, reason: str) -> None:
        self._warnings.add((line_of(node), f"{_shorten(key)}: {reason}" if key else reason))

    def read_document(self, node: yaml.Node, schema: Schema, key: str = "") -> dict[str, Any]:
        """A mapping's values, unless the file has had a mistake so far."""
        document: dict[str, Any] = self.read(node, schema, key)
        self.raise_mistakes()
        return document

    def read(self, node: yaml.Node, schema: Schema, key: str) -> Any:
        if schema.get("restricts") and (is_null(node) or node.value == ""):
            self.refuse(node, key, "the value is empty; fill it in, or leave the key out")
            return None
        kind = schema["type"]
        if isinstance(kind, list) and {"object", "array"} & set(kind):
            return node
        if kind == "array":
            return self._read_list(node, schema, key)
        if kind == "object" and isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, schema, key)
        if kind == "object":
            example = [*schema.get("properties", ()), *schema.get("unused", ()), "name"][0]
            self.refuse(node, key, f"expected keys and values, such as `{example}: ...`")
        elif isinstance(node, yaml.ScalarNode):
            return self._read_scalar(node, schema, key)
        else:
            self.refuse(node, key, "expected a single value")
        return None

    def _read_list(self, node: yaml.Node, schema: Schema, key: str) -> list[Any] | None:
        items = node.value
        if isinstance(node, yaml.ScalarNode) and schema["items"]["type"] != "object":
            # One value needs no brackets, and a variable has only commas.
            parts = node.value.split(",")
            items = [yaml.ScalarNode(node.tag, part, node.start_mark) for part in parts]
        elif not isinstance(node, yaml.SequenceNode):
            self.refuse(node, key, "expected a list")
            return None
        if len(items) > schema.get("maxItems", len(items)):
            self.refuse(node, key, f"more than the limit of {schema['maxItems']} entries")
            return None
        if len(items) < schema.get("minItems", 0):
            self.refuse(node, key, "the list is empty; fill it in, or leave the key out")
        return [self.read(item, schema["items"], f"{key}[{at}]") for at, item in enumerate(items)]

    def _read_mapping(self, node: yaml.MappingNode, schema: Schema, parent: str) -> dict[str, Any]:
        values, properties = {}, schema.get("properties", {})
        misspelt = set()
        for name, (name_node, value_node) in self._entries(node, schema, parent).items():
            key, child = join(parent, name), properties.get(name)
            if not child and (child := schema.get("additionalProperties")):
                values[name] = self.read(value_node, child, key)
            elif name in schema.get("unused", ()):
                self.warn(name_node, key, UNUSED)
            elif name in schema.get("unneeded", ()) or (
                child and self._is_unset(value_node, child)
            ):
                continue
            elif not child:
                misspelt.add(self._note_unknown(name_node, parent, schema))
            elif "ignored" not in child:
                values[name] = self.read(value_node, child, key)
            elif value_node.value not in child["ignored"]:
                self.warn(name_node, key, f"ignored. {child['description']}")
        for name in schema.get("required", ()):
            if name not in values and join(parent, name) not in misspelt:
                self.refuse(node, join(parent, name), "missing")
        return values

    def _is_unset(self, node: yaml.Node, schema: Schema) -> bool:
        is_empty = is_null(node) or (self._allows_unknown and node.value == "")
        return is_empty and not schema.get("restricts") and "null" not in schema.get("type", ())

    def _note_unknown(self, node: yaml.Node, parent: str, schema: Schema) -> str | None:
        """Refuses an unknown key or warns of it. Returns the key that was probably meant."""
        key = join(parent, node.value)
        self._unknown_keys.append(key)
        if len(self._unknown_keys) > MAX_UNKNOWN_KEYS:
            self.raise_mistakes()
            raise FileError(f"{self.path}: more than the limit of {MAX_UNKNOWN_KEYS} unknown keys")

        # Our keys may stand at the top of a file in any format.
        known = self._known_keys if parent else (*self._known_keys, self.own_keys)
        meant = spelling.intended_key(node.value, parent, schema, known)
        is_allowed = self._allows_unknown and schema.get("additionalProperties") is not False
        if not meant and is_allowed:
            beside = [join(parent, name) for name in schema["properties"]]
            meant = spelling.similar_path(key, (*beside, *self.own_keys))
        elif not meant:
            # It is an error in any case, so a distant match is still a help.
            name = spelling.resembling(node.value, schema["properties"], 0.6)
            meant = join(parent, name) if name else spelling.resembling(node.value, known[0], 0.65)

        if meant == key and "." in node.value:
            self.refuse(node, key, "unknown key; write its parts as keys, one inside the other")
        elif meant == node.value:
            self.refuse(node, key, f"unknown key; did you mean {meant} at the top of the file?")
        elif meant:
            self.refuse(node, key, f"unknown key; did you mean {meant}?")
        elif is_allowed:
            self.warn(node, key, "ignored: it is unknown")
        else:
            keys = ", ".join(schema["properties"])
            self.refuse(node, key, f"unknown key; the keys here are {keys}")
        return meant

    def _entries(self, node: yaml.MappingNode, schema: Schema, parent: str) -> Entries:
        """The mapping's entries by the schema's name for each, with those that `<<` merges in."""
        names = schema["properties"] if schema.get("anyCase") else ()
        spellings = {name.lower(): name for name in names}
        merged: Entries = {}
        own: Entries = {}
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                self.refuse(name_node, parent, "a key must be plain text")
            elif sources := goyaml.merged_mappings(name_node, value_node):
                for source in reversed(sources):
                    # In Go's YAML, a merged key also replaces one that is written above it.
                    (own if self._is_like_go else merged).update(
                        self._entries(source, schema, parent)
                    )
            else:
                typed: str = name_node.value
                name = spellings.get(typed.lower(), typed)
                if name in own and any(own[name][0] is key for key, _ in node.value):
                    self._note_duplicate(own[name][0], name_node, join(parent, name))
                own[name] = (name_node, value_node)
        return merged | own

    def _note_duplicate(self, first: yaml.Node, second: yaml.Node, key: str) -> None:
        # Of two spellings Go takes the later in the alphabet, which nobody intends.
        if self._is_like_go and first.value == second.value:
            reason = f"set again on line {line_of(second)}, and only the last one counts"
            self.warn(first, key, f"ignored: it is {reason}")
        else:
            self.refuse(second, key, f"already set on line {line_of(first)}")

    def _read_scalar(self, node: yaml.ScalarNode, schema: Schema, key: str) -> Any:
        text = node.value.strip(" \t\r\n")
        value = _convert(_as_go_reads(node, text, schema) if self._is_like_go else text, schema)
        try:
            _validator(json.dumps(schema))(value)
            return str(parse_network(value)) if schema.get("network") else value
        except fastjsonschema.JsonSchemaValueException as error:
            self.refuse(node, key, f"{_shorten(node.value)!r} {_expectation(error, schema)}")
        except ValueError as error:
            self.refuse(node, key, str(error))
        return None

    def _lines(self, notes: set[tuple[int, str]]) -> list[str]:
        return [printable(f"{self.path}:{line}: {text}") for line, text in sorted(notes)]


@functools.cache
def _validator(schema_json: str) -> Callable[[Any], Any]:
    validator: Callable[[Any], Any] = fastjsonschema.compile(json.loads(schema_json))
    return validator


def _as_go_reads(node: yaml.ScalarNode, text: str, schema: Schema) -> str:
    """The usual spelling of a number or boolean: Go reads `010` as 8, and `y` as true."""
    value = goyaml.scalar(node)
    kind = {bool: "boolean", int: "integer"}.get(type(value))
    return str(value) if kind and kind in schema["type"] else text


def _convert(text: str, schema: Schema) -> Any:
    """`text` as the type that the schema wants, or unchanged for the validator to refuse."""
    if schema["type"] == "boolean":
        return yaml.SafeLoader.bool_values.get(text.lower(), text)
    if schema["type"] in ("integer", "number"):
        if re.fullmatch(r"[-+]?[0-9]{1,20}(\.0+)?", text):
            return int(text.partition(".")[0])
        if re.fullmatch(r"[-+]?[0-9]{0,20}\.?[0-9]{1,20}([eE][-+]?[0-9]{1,2})?", text):
            return float(text) if schema["type"] == "number" else text
    elif "enum" in schema:
        return text.lower()
    return text


def _expectation(error: Any, schema: Schema) -> str:
    if error.rule == "pattern":
        return f"is not valid; write it like {' or '.join(map(repr, schema['examples']))}"
    if error.rule == "enum":
        return f"is not one of {', '.join(map(str, schema['enum']))}"
    if error.rule == "type":
        kinds = {"boolean": "true or false", "integer": "a whole number", "number": "a number"}
        return f"is not {kinds[schema['type']]}"
    return str(error.message).removeprefix("data ")


def _shorten(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."
