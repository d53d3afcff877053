"""The flags that NVIDIA's plugin gets as variables or arguments, which win over its file."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from gpunode.config import nvidia
from gpunode.config.document import Reader, mapping_of

Values = dict[str, Any]
# As Go's strconv.ParseBool has them, beside `true` and `false`.
SHORT_BOOLEANS = {"1": "true", "t": "true", "0": "false", "f": "false"}


class Flag(NamedTuple):
    # Its place in the `version: v1` file.
    path: tuple[str, ...]
    schema: Values


def _flags(section: Values, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Flag]]:
    for name, child in section.get("properties", {}).items():
        if "variable" in child:
            yield child["variable"], Flag((*path, name), child)
        yield from _flags(child, (*path, name))


# By the name of the variable.
FLAGS = dict(_flags(nvidia.SCHEMA))


class Overrides:
    """Flags by their variables. A later one replaces an earlier one."""

    def __init__(self, place: yaml.Node, reader: Reader) -> None:
        """`reader` is that of the file which sets them, and a profile may be in another."""
        self._place = place
        self._reader = reader
        self._keys: dict[str, str] = {}
        self._values: dict[str, yaml.Node] = {}
        self._sources: dict[str, str] = {}
        self._defaults: dict[str, yaml.Node] = {}

    def __contains__(self, variable: str) -> bool:
        return variable in self._values

    def set(self, variable: str, value: yaml.Node | str, source: str, name: str = "") -> None:
        """For messages, `source` names the key that sets it, and `name` the entry of that list."""
        self._values[variable] = self._node(variable, value)
        self._sources[variable] = source
        self._keys[variable] = f"{source}: {name}" if name else source

    def differs(self, variable: str, value: yaml.Node, other: str) -> bool:
        """Whether two values for the variable mean different things."""
        one, two = (str(self._node(variable, each).value).lower() for each in (value, other))
        return one != two

    def mask(self, variable: str, source: str) -> None:
        """Keeps the file's value from counting, and leaves our own default in its place."""
        self._sources[variable] = source

    def set_default(self, variable: str, value: yaml.Node | str) -> None:
        """Gives a value that the file wins over."""
        self._defaults[variable] = self._node(variable, value)

    def applied_to(self, document: Values, node: yaml.Node, reader: Reader) -> Values:
        """The plugin's file as the plugin saw it, with a warning for each flag that lost."""
        defaults, given = self._read(self._defaults), self._read(self._values)
        flags = {variable: _at(document, flag.path) for variable, flag in FLAGS.items()}
        for variable, source in self._sources.items():
            path = FLAGS[variable].path
            if flags[variable] not in (None, given.get(variable)):
                reason = f"ignored, as it was by NVIDIA's plugin: {source} sets {variable}"
                reader.warn(node, ".".join(path), f"{reason}, which wins")
            flags[variable] = given.get(variable)
        for variable in self._defaults:
            if flags[variable] is None:
                flags[variable] = defaults[variable]
        kept = {key: document[key] for key in ("resources", "sharing") if key in document}
        return kept | _tree({name: value for name, value in flags.items() if value is not None})

    def _node(self, variable: str, value: yaml.Node | str) -> yaml.Node:
        node = value
        if isinstance(node, str):
            node = yaml.ScalarNode("", node, self._place.start_mark)
        if FLAGS[variable].schema.get("type") == "boolean" and isinstance(node, yaml.ScalarNode):
            text = SHORT_BOOLEANS.get(node.value.lower(), node.value or "false")
            node = yaml.ScalarNode(node.tag, text, node.start_mark)
        return node

    def _read(self, nodes: dict[str, yaml.Node]) -> Values:
        """The values by their variables. A mistake is named by the key that the file has."""
        values = {}
        for variable, node in nodes.items():
            key = self._keys.get(variable, variable)
            schema = {"type": "object", "properties": {key: FLAGS[variable].schema}}
            read = self._reader.like_go(schema).read(mapping_of({key: node}), schema, "")
            values[variable] = read.get(key)
        self._reader.raise_mistakes()
        return values


def _tree(flags: Values) -> Values:
    tree: Values = {}
    for variable, value in flags.items():
        *sections, name = FLAGS[variable].path
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def _at(document: Values, path: tuple[str, ...]) -> Any:
    for section in path[:-1]:
        document = document.get(section, {})
    return document.get(path[-1])
