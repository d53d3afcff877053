"""Reads YAML into plain data under a JSON Schema, and reports every error with its line.

The schema decides each value's type, and YAML's own type inference is not used. So `"5"` is a
number where the schema requires one, and `name: 0123` or `name: no` stays text.

Any schema may use these extra keywords:
- `restricts` marks a key that must not be empty, because leaving it out selects or allows more.
- `network` marks text that must be an IP address or a CIDR range.

The schemas in `compat` may use four more:
- `ignored` marks a key that has no effect in gpunode, and lists the values that need no warning.
- `unused` lists a section's other valid keys. Each gets a warning, and is never taken for a typo.
- `unneeded` lists valid keys that are skipped without a warning.
- `anyCase` marks a section whose keys NVIDIA's program accepts in upper or lower case.
"""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from gpunode.config import suggestions
from gpunode.config.scalars import Schema, parse_scalar, shorten
from gpunode.config.suggestions import join_key
from gpunode.config.yaml_nodes import make_mapping
from gpunode.util import goyaml
from gpunode.util.text import printable
from gpunode.util.yamlfile import FileError, is_null, line_of, parse_yaml, read_bytes

Entries = dict[str, tuple[yaml.Node, yaml.Node]]
MAX_ERRORS_SHOWN = 20
# Finding a suggestion for an unknown key is slow, so their number is limited.
MAX_UNKNOWN_KEYS = 1000
NO_EFFECT = "ignored, because it has no effect on an agent that runs on the host"


def load_document(path: Path, schema: Schema) -> dict[str, Any]:
    """Returns the values of a YAML file, or raises FileError if they do not fit the schema."""
    node = parse_yaml(read_bytes(path), path) or make_mapping({})
    return SchemaReader(path, schema).read_document(node, schema)


class SchemaReader:
    """Reads the nodes of one file, and collects its errors and warnings.

    Where the schema allows either a collection or a scalar, the value is returned as its node for
    the caller to read. The `key` of each method is the path that messages show for the node.
    """

    def __init__(self, path: Path, schema: Schema, other_keys: Iterable[str] = ()) -> None:
        """`other_keys` are other formats' top-level keys, which are used only for suggestions."""
        self.path = path
        self.gpunode_keys = tuple(suggestions.key_paths(schema))
        self._known_keys: suggestions.Keys = self.gpunode_keys, tuple(other_keys)
        self._errors: set[tuple[int, str]] = set()
        self._warnings: set[tuple[int, str]] = set()
        self._unknown_keys: list[str] = []
        self._reads_as_go = self._allows_unknown = False

    def for_go_program(
        self, schema: Schema, *, allow_unknown: bool = True, other_keys: Iterable[str] = ()
    ) -> "SchemaReader":
        """Returns a reader for a part of this file that a Go program, such as NVIDIA's, reads.

        The new reader follows Go's YAML rules, and shares this reader's errors and warnings.

        With `allow_unknown`, an unknown key is an error only if it is a near miss of a key in the
        schema or in `other_keys`. Any other unknown key may come from a later release, so it gets a
        warning, except in a section that has `additionalProperties: false`.
        """
        reader = copy.copy(self)
        reader._reads_as_go, reader._allows_unknown = True, allow_unknown
        reader._known_keys = tuple(suggestions.key_paths(schema)), tuple(other_keys)
        return reader

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(self._format(self._warnings))

    def raise_errors(self) -> None:
        """Raises one FileError that lists the errors found so far, if there are any."""
        if self._errors:
            raise FileError("\n".join(self._format(self._errors)[:MAX_ERRORS_SHOWN]))

    def add_error(self, node: yaml.Node, key: str, reason: str) -> None:
        self._errors.add((line_of(node), f"{shorten(key)}: {reason}" if key else reason))

    def add_warning(self, node: yaml.Node, key: str, reason: str) -> None:
        self._warnings.add((line_of(node), f"{shorten(key)}: {reason}" if key else reason))

    def read_document(self, node: yaml.Node, schema: Schema, key: str = "") -> dict[str, Any]:
        """Returns a mapping's values, or raises FileError if the file has any error so far."""
        document: dict[str, Any] = self.read(node, schema, key)
        self.raise_errors()
        return document

    def read(self, node: yaml.Node, schema: Schema, key: str) -> Any:
        """Returns a node's value. An invalid value is recorded as an error and read as None."""
        if schema.get("restricts") and (is_null(node) or node.value == ""):
            self.add_error(node, key, "the value is empty; fill it in, or leave the key out")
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
            self.add_error(node, key, f"the value must be a mapping, such as `{example}: ...`")
        elif isinstance(node, yaml.ScalarNode):
            return self._read_scalar(node, schema, key)
        else:
            self.add_error(node, key, "this must be a single value, not a list or a mapping")
        return None

    def _read_list(self, node: yaml.Node, schema: Schema, key: str) -> list[Any] | None:
        items = node.value
        if isinstance(node, yaml.ScalarNode) and schema["items"]["type"] != "object":
            # A list of one value needs no brackets. An environment variable holds a list as
            # text with commas.
            parts = node.value.split(",")
            items = [yaml.ScalarNode(node.tag, part, node.start_mark) for part in parts]
        elif not isinstance(node, yaml.SequenceNode):
            self.add_error(node, key, "the value must be a list")
            return None
        if len(items) > schema.get("maxItems", len(items)):
            self.add_error(node, key, f"the list exceeds the limit of {schema['maxItems']} entries")
            return None
        if len(items) < schema.get("minItems", 0):
            self.add_error(node, key, "the list is empty; fill it in, or leave the key out")
        return [
            self.read(item, schema["items"], f"{key}[{index}]") for index, item in enumerate(items)
        ]

    def _read_mapping(self, node: yaml.MappingNode, schema: Schema, parent: str) -> dict[str, Any]:
        values, properties = {}, schema.get("properties", {})
        suggested_keys = set()
        for name, (name_node, value_node) in self._entries(node, schema, parent).items():
            key, child = join_key(parent, name), properties.get(name)
            if not child and (child := schema.get("additionalProperties")):
                values[name] = self.read(value_node, child, key)
            elif name in schema.get("unused", ()):
                self.add_warning(name_node, key, NO_EFFECT)
            elif name in schema.get("unneeded", ()) or (
                child and self._is_unset(value_node, child)
            ):
                continue
            elif not child:
                suggested_keys.add(self._report_unknown_key(name_node, parent, schema))
            elif "ignored" not in child:
                values[name] = self.read(value_node, child, key)
            elif value_node.value not in child["ignored"]:
                self.add_warning(name_node, key, f"ignored. {child['description']}")
        for name in schema.get("required", ()):
            if name not in values and join_key(parent, name) not in suggested_keys:
                self.add_error(node, join_key(parent, name), "missing; this key is required")
        return values

    def _is_unset(self, node: yaml.Node, schema: Schema) -> bool:
        """Returns whether an empty value counts as if its key had been left out."""
        is_empty = is_null(node) or (self._allows_unknown and node.value == "")
        return is_empty and not schema.get("restricts") and "null" not in schema.get("type", ())

    def _report_unknown_key(self, node: yaml.Node, parent: str, schema: Schema) -> str | None:
        """Records an error or a warning for an unknown key, and returns the suggested key."""
        key = join_key(parent, node.value)
        self._unknown_keys.append(key)
        if len(self._unknown_keys) > MAX_UNKNOWN_KEYS:
            self.raise_errors()
            raise FileError(
                f"{self.path}: the file has more than the limit of {MAX_UNKNOWN_KEYS} unknown keys"
            )

        # gpunode's own keys are allowed at the top of a file in any format.
        known = self._known_keys if parent else (*self._known_keys, self.gpunode_keys)
        suggestion = suggestions.find_near_miss(node.value, parent, schema, known)
        is_allowed = self._allows_unknown and schema.get("additionalProperties") is not False
        if not suggestion and is_allowed:
            siblings = [join_key(parent, name) for name in schema["properties"]]
            suggestion = suggestions.find_similar_path(key, (*siblings, *self.gpunode_keys))
        elif not suggestion:
            # The key is an error in any case, so even a distant match helps the user.
            if name := suggestions.find_similar_name(node.value, schema["properties"], 0.6):
                suggestion = join_key(parent, name)
            else:
                suggestion = suggestions.find_similar_name(node.value, known[0], 0.65)

        if suggestion == key and "." in node.value:
            self.add_error(node, key, "unknown key; write a dotted path as nested keys")
        elif suggestion == node.value:
            self.add_error(
                node, key, f"unknown key; did you mean {suggestion} at the top of the file?"
            )
        elif suggestion:
            self.add_error(node, key, f"unknown key; did you mean {suggestion}?")
        elif is_allowed:
            self.add_warning(node, key, "ignored, because this key is unknown")
        else:
            keys = ", ".join(schema["properties"])
            self.add_error(node, key, f"unknown key; the keys allowed here are {keys}")
        return suggestion

    def _entries(self, node: yaml.MappingNode, schema: Schema, parent: str) -> Entries:
        """Returns a mapping's entries, including those from `<<`, by their names in the schema."""
        names = schema["properties"] if schema.get("anyCase") else ()
        spellings = {name.lower(): name for name in names}
        merged: Entries = {}
        explicit: Entries = {}
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                self.add_error(name_node, parent, "a key must be plain text")
            elif sources := goyaml.merged_mappings(name_node, value_node):
                for source in reversed(sources):
                    # In Go's YAML, a merged key also replaces a key that is written above it.
                    target = explicit if self._reads_as_go else merged
                    target.update(self._entries(source, schema, parent))
            else:
                typed: str = name_node.value
                name = spellings.get(typed.lower(), typed)
                if name in explicit and any(explicit[name][0] is key for key, _ in node.value):
                    self._report_duplicate(explicit[name][0], name_node, join_key(parent, name))
                explicit[name] = (name_node, value_node)
        return merged | explicit

    def _report_duplicate(self, first: yaml.Node, second: yaml.Node, key: str) -> None:
        # If a key appears in two different cases, Go uses the one that sorts last. Nobody intends
        # that, so only an exact repeat is accepted.
        if self._reads_as_go and first.value == second.value:
            reason = f"set again on line {line_of(second)} and the last value is used"
            self.add_warning(first, key, f"ignored, because it is {reason}")
        else:
            self.add_error(second, key, f"this key is already set on line {line_of(first)}")

    def _read_scalar(self, node: yaml.ScalarNode, schema: Schema, key: str) -> Any:
        try:
            return parse_scalar(node, schema, as_go=self._reads_as_go)
        except ValueError as error:
            self.add_error(node, key, str(error))
            return None

    def _format(self, messages: set[tuple[int, str]]) -> list[str]:
        return [printable(f"{self.path}:{line}: {text}") for line, text in sorted(messages)]
