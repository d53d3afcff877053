"""Converts one YAML scalar to the type that its schema requires, and validates it."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import fastjsonschema
import yaml

from gpunode.util import goyaml
from gpunode.util.networks import parse_network

Schema = Mapping[str, Any]


def parse_scalar(node: yaml.ScalarNode, schema: Schema, *, as_go: bool) -> Any:
    """Returns the scalar's value, or raises ValueError with a message for the user."""
    text = node.value.strip(" \t\r\n")
    value = _convert(_as_go_reads(node, text, schema) if as_go else text, schema)
    try:
        _validator(json.dumps(schema))(value)
    except fastjsonschema.JsonSchemaValueException as error:
        raise ValueError(f"{shorten(node.value)!r} {_describe_violation(error, schema)}") from None
    return str(parse_network(value)) if schema.get("network") else value


def shorten(text: str) -> str:
    """Returns the user's text, cut to a length that fits in a message."""
    return text if len(text) <= 80 else f"{text[:77]}..."


@functools.cache
def _validator(schema_json: str) -> Callable[[Any], Any]:
    validator: Callable[[Any], Any] = fastjsonschema.compile(json.loads(schema_json))
    return validator


def _as_go_reads(node: yaml.ScalarNode, text: str, schema: Schema) -> str:
    """Returns a number or boolean in its usual spelling. Go reads `010` as 8 and `y` as true."""
    value = goyaml.scalar(node)
    kind = {bool: "boolean", int: "integer"}.get(type(value))
    return str(value) if kind and kind in schema["type"] else text


def _convert(text: str, schema: Schema) -> Any:
    """Returns `text` as the schema's type, or unchanged so that the validator rejects it."""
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


def _describe_violation(error: Any, schema: Schema) -> str:
    if error.rule == "pattern":
        return f"is not valid; write it like {' or '.join(map(repr, schema['examples']))}"
    if error.rule == "enum":
        return f"is not one of {', '.join(map(str, schema['enum']))}"
    if error.rule == "type":
        kinds = {"boolean": "true or false", "integer": "a whole number", "number": "a number"}
        return f"is not {kinds[schema['type']]}"
    return str(error.message).removeprefix("data ")
