"""The variables and arguments of NVIDIA's device plugin, which override its config file."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from gpunode.config.compat import plugin_config
from gpunode.config.schema_reader import SchemaReader
from gpunode.config.yaml_nodes import make_mapping

Values = dict[str, Any]
# Go's strconv.ParseBool accepts these as well as `true` and `false`.
SHORT_BOOLEANS = {"1": "true", "t": "true", "0": "false", "f": "false"}


class Flag(NamedTuple):
    """One of the plugin's flags: its path in the `version: v1` file, and its schema."""

    path: tuple[str, ...]
    schema: Values


def _flags(section: Values, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Flag]]:
    for name, child in section.get("properties", {}).items():
        if "variable" in child:
            yield child["variable"], Flag((*path, name), child)
        yield from _flags(child, (*path, name))


# This holds every flag by the name of its environment variable.
FLAGS = dict(_flags(plugin_config.SCHEMA))


class FlagOverrides:
    """The values of the plugin's flags, by variable. A later value replaces an earlier one."""

    def __init__(self, position: yaml.Node, reader: SchemaReader) -> None:
        """`reader` reads the file that sets the flags. A config profile may be in another file."""
        self._position = position
        self._reader = reader
        self._keys: dict[str, str] = {}
        self._values: dict[str, yaml.Node] = {}
        self._sources: dict[str, str] = {}
        self._defaults: dict[str, yaml.Node] = {}

    def __contains__(self, variable: str) -> bool:
        return variable in self._values

    def set(self, variable: str, value: yaml.Node | str, source: str, name: str = "") -> None:
        """Sets a flag. For messages, `source` is the key that sets it and `name` its list entry."""
        self._values[variable] = self._node(variable, value)
        self._sources[variable] = source
        self._keys[variable] = f"{source}: {name}" if name else source

    def differs(self, variable: str, value: yaml.Node, other_value: str) -> bool:
        """Returns whether two values for the variable mean different things."""
        first, second = (
            str(self._node(variable, candidate).value).lower() for candidate in (value, other_value)
        )
        return first != second

    def mask(self, variable: str, source: str) -> None:
        """Discards the config file's value for a flag, so that gpunode's default applies."""
        self._sources[variable] = source

    def set_default(self, variable: str, value: yaml.Node | str) -> None:
        """Sets a value that applies only if nothing else sets the flag."""
        self._defaults[variable] = self._node(variable, value)

    def apply_to(self, document: Values, node: yaml.Node, reader: SchemaReader) -> Values:
        """Returns the config file with the flags applied, and warns of each overridden value."""
        defaults, given = self._read(self._defaults), self._read(self._values)
        flags = {variable: _value_at(document, flag.path) for variable, flag in FLAGS.items()}
        for variable, source in self._sources.items():
            path = FLAGS[variable].path
            if flags[variable] not in (None, given.get(variable)):
                reason = f"ignored, because {source} sets {variable}, which overrides it"
                reader.add_warning(node, ".".join(path), f"{reason} in NVIDIA's plugin too")
            flags[variable] = given.get(variable)
        for variable in self._defaults:
            if flags[variable] is None:
                flags[variable] = defaults[variable]
        kept = {key: document[key] for key in ("resources", "sharing") if key in document}
        return kept | _as_document(
            {name: value for name, value in flags.items() if value is not None}
        )

    def _node(self, variable: str, value: yaml.Node | str) -> yaml.Node:
        """Returns the value as a node, with a boolean in its usual spelling."""
        node = value
        if isinstance(node, str):
            node = yaml.ScalarNode("", node, self._position.start_mark)
        if FLAGS[variable].schema.get("type") == "boolean" and isinstance(node, yaml.ScalarNode):
            text = SHORT_BOOLEANS.get(node.value.lower(), node.value or "false")
            node = yaml.ScalarNode(node.tag, text, node.start_mark)
        return node

    def _read(self, nodes: dict[str, yaml.Node]) -> Values:
        """Returns the validated values by variable. An error names the key that the user wrote."""
        values = {}
        for variable, node in nodes.items():
            key = self._keys.get(variable, variable)
            schema = {"type": "object", "properties": {key: FLAGS[variable].schema}}
            read = self._reader.for_go_program(schema).read(make_mapping({key: node}), schema, "")
            values[variable] = read.get(key)
        self._reader.raise_errors()
        return values


def _as_document(flags: Values) -> Values:
    """Returns the flags nested as they are in the plugin's config file."""
    tree: Values = {}
    for variable, value in flags.items():
        *sections, name = FLAGS[variable].path
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def _value_at(document: Values, path: tuple[str, ...]) -> Any:
    for section in path[:-1]:
        document = document.get(section, {})
    return document.get(path[-1])
