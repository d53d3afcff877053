"""Turns a YAML file into plain data under a JSON Schema, naming every mistake with its line.

The schema, not YAML's guesswork, decides each value's type: `"5"` is a number where a number
is wanted, and `name: 0123` or `name: no` stays the text that was typed.
"""

import difflib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import fastjsonschema
import yaml

from gpunode.base.text import printable
from gpunode.base.yamlfile import MERGE_TAG, FileError, is_null, line_of, read_yaml

Schema = Mapping[str, Any]
MAX_MISTAKES_SHOWN = 20


def load_document(path: Path, schema: Schema) -> dict[str, Any]:
    reader = Reader(path, schema)
    document: dict[str, Any] = reader.read(read_yaml(path) or mapping_of({}), schema, "")
    reader.raise_mistakes()
    return document


def mapping_of(tree: Mapping[str, Any], place: yaml.Node | None = None) -> yaml.MappingNode:
    """A mapping that is not in the file, of values that are."""
    pairs = []
    for name, value in tree.items():
        node = value if isinstance(value, yaml.Node) else mapping_of(value, place)
        pairs.append((yaml.ScalarNode("", name, node.start_mark), node))
    return yaml.MappingNode("", pairs, place.start_mark if place else None)


class Reader:
    """A value that may be a collection or not is left as its node, for the caller to read."""

    def __init__(self, path: Path, schema: Schema) -> None:
        self._path = path
        self._mistakes: set[tuple[int, str]] = set()
        self._warnings: set[tuple[int, str]] = set()
        self._every_key = list(_keys_of(schema))
        self._is_lenient = False

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(self._lines(self._warnings))

    def raise_mistakes(self) -> None:
        if self._mistakes:
            raise FileError("\n".join(self._lines(self._mistakes)[:MAX_MISTAKES_SHOWN]))

    def refuse(self, node: yaml.Node, key: str, reason: str) -> None:
        self._mistakes.add((line_of(node), f"{_shorten(key)}: {reason}" if key else reason))

    def warn(self, node: yaml.Node, key: str, reason: str) -> None:
        self._warnings.add((line_of(node), f"{_shorten(key)}: {reason}"))

    def read_leniently(self, node: yaml.Node, schema: Schema) -> dict[str, Any]:
        """As NVIDIA's programs read: in any case, and past keys that they do not know."""
        self._is_lenient = True
        document: dict[str, Any] = self.read(node, schema, "")
        self._is_lenient = False
        self.raise_mistakes()
        return document

    def read(self, node: yaml.Node, schema: Schema, key: str) -> Any:
        kind = schema["type"]
        if isinstance(kind, list) and {"object", "array"} & set(kind):
            return node
        if kind == "array":
            return self._read_list(node, schema, key)
        if kind == "object" and isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, schema, key)
        if kind == "object":
            example = next(iter(schema.get("properties", ())), "name")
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
        spellings = {name.lower(): name for name in properties} if self._is_lenient else {}
        for typed, (name_node, value_node) in self.entries(node, parent).items():
            name = spellings.get(typed.lower(), typed)
            key, child = _join(parent, name), properties.get(name)
            if not child and (child := schema.get("additionalProperties")):
                values[name] = self.read(value_node, child, key)
            elif not child:
                self._note_unknown(name_node, parent, schema)
            elif is_null(value_node) or (self._is_lenient and value_node.value == ""):
                continue
            elif "ignored" not in child:
                values[name] = self.read(value_node, child, key)
            elif value_node.value not in child["ignored"] and child["ignored"] != ["*"]:
                self.warn(name_node, key, f"ignored. {child['description']}")
        for name in schema.get("required", ()):
            if name not in values:
                self.refuse(node, _join(parent, name), "missing")
        return values

    def _note_unknown(self, node: yaml.Node, parent: str, schema: Schema) -> None:
        key = _join(parent, node.value)
        if not self._is_lenient:
            self.refuse(node, key, f"unknown key; {self._hint(node.value, parent, schema)}")
        elif close := difflib.get_close_matches(key[:80], self._near(parent, schema), 1, 0.85):
            self.warn(node, key, f"ignored; did you mean {close[0]}?")
        else:
            self.warn(node, key, "ignored: it is unknown, or means nothing on a host")

    def _near(self, parent: str, schema: Schema) -> list[str]:
        return [*(_join(parent, name) for name in schema["properties"]), *self._every_key]

    def entries(
        self, node: yaml.MappingNode, parent: str
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """The mapping's entries by name, on top of those that it merges in with `<<`."""
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for name_node, value_node in node.value:
            name = name_node.value
            if not isinstance(name_node, yaml.ScalarNode):
                self.refuse(name_node, parent, "a key must be plain text")
            elif name_node.tag == MERGE_TAG and isinstance(value_node, yaml.MappingNode):
                merged.update(self.entries(value_node, parent))
            elif name in own:
                first = line_of(own[name][0])
                self.refuse(name_node, _join(parent, name), f"already set on line {first}")
            else:
                own[name] = (name_node, value_node)
        return merged | own

    def _read_scalar(self, node: yaml.ScalarNode, schema: Schema, key: str) -> Any:
        # JSON escapes some characters as two halves, which PyYAML leaves apart.
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        value = _convert(text.strip(), schema)
        try:
            return _validator(json.dumps(schema))(value)
        except fastjsonschema.JsonSchemaValueException as error:
            self.refuse(node, key, f"{_shorten(text)!r} {_expectation(error, schema)}")
            return None

    def _hint(self, name: str, parent: str, schema: Schema) -> str:
        """The likely intended key: one beside it, or else one that belongs elsewhere."""
        siblings = [_join(parent, sibling) for sibling in schema["properties"]]
        spellings = [
            {_squash(key.rpartition(".")[2]): key for key in siblings},
            {_squash(key): key for key in self._every_key},
            {_squash(key.rpartition(".")[2]): key for key in self._every_key},
        ]
        typed = _squash(name)
        for cutoff in (1, 0.8, 0.65):
            for keys in spellings:
                if close := difflib.get_close_matches(typed, keys, n=1, cutoff=cutoff):
                    return f"did you mean {keys[close[0]]}?"
        return f"the keys here are {', '.join(schema['properties'])}"

    def _lines(self, notes: set[tuple[int, str]]) -> list[str]:
        return [printable(f"{self._path}:{line}: {text}") for line, text in sorted(notes)]


@functools.cache
def _validator(schema_json: str) -> Callable[[Any], Any]:
    validator: Callable[[Any], Any] = fastjsonschema.compile(json.loads(schema_json))
    return validator


def _convert(text: str, schema: Schema) -> Any:
    """`text` as the type that the schema wants, or unchanged for the validator to refuse."""
    if schema["type"] == "boolean":
        return yaml.SafeLoader.bool_values.get(text.lower(), text)
    if schema["type"] in ("integer", "number"):
        if re.fullmatch(r"[-+]?[0-9]{1,20}", text):
            return int(text)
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


def _keys_of(schema: Schema, parent: str = "") -> Iterator[str]:
    for name, child in schema.get("properties", {}).items():
        yield _join(parent, name)
        yield from _keys_of(child, _join(parent, name))


def _join(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def _squash(key: str) -> str:
    return re.sub(r"[^a-z0-9]", "", _shorten(key).lower())


def _shorten(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."
