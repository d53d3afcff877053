"""Reads a file in our format, NVIDIA's or both, and gives it back in ours alone."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from gpunode.base.yamlfile import FileError, line_of, parse_yaml, read_text
from gpunode.config import nvidia, serving
from gpunode.config.document import Reader, mapping_of
from gpunode.config.settings import SCHEMA_FILE
from gpunode.config.wrappers import Unwrapped, unwrap

SCHEMA = json.loads(SCHEMA_FILE.read_text())
PROFILE_SCHEMA = {**SCHEMA, "properties": {key: SCHEMA["properties"][key] for key in serving.KEYS}}
MAX_PROFILES = SCHEMA["properties"]["profiles"]["maxProperties"]
# A ConfigMap's key.
PROFILE_NAME = r"[A-Za-z0-9_.-]{1,253}"

Values = dict[str, Any]


class Reading(NamedTuple):
    values: Values
    warnings: tuple[str, ...]


def read_config(path: Path) -> Reading:
    text = read_text(path)
    text, skipped_lines = nvidia.in_log(text) or (text, 0)
    node = parse_yaml(text, path, skipped_lines) or mapping_of({})
    reader = Reader(path, SCHEMA)
    own, foreign = _read(node, SCHEMA, reader, "")
    bodies = {**foreign.profiles, **own.pop("profiles", {})}
    if len(bodies) > MAX_PROFILES:
        raise FileError(f"{path}: more than the limit of {MAX_PROFILES} profiles")

    values = serving.overlaid(serving.overlaid(foreign.values, foreign.overrides), own)
    if bodies:
        values["profiles"] = {
            name: serving.overlaid(_read_profile(name, body, path, reader), foreign.overrides)
            for name, body in bodies.items()
        }
    else:
        values.pop("profile_fallbacks", None)
    if (default := values.get("default_profile")) and default not in bodies:
        reader.refuse(node, "default_profile", f"there is no profile {default}")
    reader.raise_mistakes()
    return Reading(values, reader.warnings)


def _read(node: yaml.Node, schema: Values, reader: Reader, key: str) -> tuple[Values, Unwrapped]:
    """Our keys, and NVIDIA's beside them. With none of NVIDIA's, any other key is a mistake."""
    foreign = None
    if isinstance(node, yaml.MappingNode):
        entries = reader.entries(node, key)
        theirs = [pair for name, pair in entries.items() if name not in schema["properties"]]
        if foreign := unwrap(yaml.MappingNode(node.tag, theirs, node.start_mark), reader):
            ours = [pair for pair in entries.values() if pair not in theirs]
            node = yaml.MappingNode(node.tag, ours, node.start_mark)
    own = reader.read(node, schema, key)
    reader.raise_mistakes()
    for name, reason in serving.contradictions(own):
        reader.refuse(node, f"{key}.{name}".lstrip("."), reason)
    if foreign and "pools" in own and "pools" in foreign.values:
        reader.refuse(node, "pools", "give these or NVIDIA's `resources` and `sharing`, not both")
    return own, foreign or Unwrapped()


def _read_profile(name: str, body: yaml.Node, path: Path, reader: Reader) -> Values:
    key = f"profiles.{name}"
    if not re.fullmatch(PROFILE_NAME, name):
        reader.refuse(body, key, "a name has only letters, digits, `-`, `_` and `.`")
    if isinstance(body, yaml.ScalarNode):
        # A block's text begins on the line after its mark.
        skipped_lines = line_of(body) if body.style == "|" else line_of(body) - 1
        body = parse_yaml(body.value, path, skipped_lines) or mapping_of({})
    own, foreign = _read(body, PROFILE_SCHEMA, reader, key)
    if foreign.profiles:
        reader.refuse(body, key, "a profile cannot hold profiles")
    is_foreign = isinstance(body, yaml.MappingNode) and len(own) < len(body.value)
    # NVIDIA's file says all there is to say about sharing, even by its silence.
    translated = {"pools": [], **foreign.values} if is_foreign else {}
    translated = serving.overlaid(translated, foreign.overrides)
    return serving.overlaid({k: v for k, v in translated.items() if k in serving.KEYS}, own)
