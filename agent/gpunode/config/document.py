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

from gpunode.base.yamlfile import MERGE_TAG, FileError, is_null, line_of, read_yaml

Schema = Mapping[str, Any]
MAX_MISTAKES_SHOWN = 20


def load_document(path: Path, schema: Schema) -> dict[str, Any]:
    node = read_yaml(path) or yaml.MappingNode("tag:yaml.org,2002:map", [])
    reader = _Reader(schema)
    document: dict[str, Any] = reader.read(node, schema, "")
    if reader.mistakes:
        lines = [f"{path}:{line}: {text}" for line, text in sorted(set(reader.mistakes))]
        raise FileError("\n".join(lines[:MAX_MISTAKES_SHOWN]))
    return document


class _Reader:
    def __init__(self, schema: Schema) -> None:
        self.mistakes: list[tuple[int, str]] = []
        self._every_key = list(_keys_of(schema))

    def read(self, node: yaml.Node, schema: Schema, key: str) -> Any:
        if schema["type"] == "object":
            if isinstance(node, yaml.MappingNode):
                return self._read_mapping(node, schema, key)
            example = next(iter(schema["properties"]))
            self._refuse(node, key, f"expected keys and values, such as `{example}: ...`")
        elif schema["type"] == "array":
            if isinstance(node, yaml.SequenceNode):
                items = enumerate(node.value)
                return [self.read(item, schema["items"], f"{key}[{at}]") for at, item in items]
            self._refuse(node, key, "expected a list")
        elif isinstance(node, yaml.ScalarNode):
            return self._read_scalar(node, schema, key)
        else:
            self._refuse(node, key, "expected a single value")
        return None

    def _read_mapping(self, node: yaml.MappingNode, schema: Schema, parent: str) -> dict[str, Any]:
        values = {}
        for name, (name_node, value_node) in self._entries(node, parent).items():
            key = _join(parent, name)
            if name not in schema["properties"]:
                self._refuse(name_node, key, f"unknown key; {self._hint(name, parent, schema)}")
            elif not is_null(value_node):
                values[name] = self.read(value_node, schema["properties"][name], key)
        for name in schema.get("required", ()):
            if name not in values:
                self._refuse(node, _join(parent, name), "missing")
        return values

    def _entries(
        self, node: yaml.MappingNode, parent: str
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """The mapping's entries by name, on top of those that it merges in with `<<`."""
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for name_node, value_node in node.value:
            name = name_node.value
            if not isinstance(name_node, yaml.ScalarNode):
                self._refuse(name_node, parent, "a key must be plain text")
            elif name_node.tag == MERGE_TAG and isinstance(value_node, yaml.MappingNode):
                merged.update(self._entries(value_node, parent))
            elif name in own:
                first = line_of(own[name][0])
                self._refuse(name_node, _join(parent, name), f"already set on line {first}")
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
            self._refuse(node, key, f"{_shorten(text)!r} {_expectation(error, schema)}")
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

    def _refuse(self, node: yaml.Node, key: str, reason: str) -> None:
        self.mistakes.append((line_of(node), f"{_shorten(key)}: {reason}" if key else reason))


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
