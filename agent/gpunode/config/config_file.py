"""Parses one config file, which may have gpunode's keys, one of NVIDIA's formats, or both.

The result has only gpunode's keys. In this module, `native` is the part of a file that has
gpunode's keys, and `imported` is the part that is in another format.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from gpunode.config import SCHEMA_FILE
from gpunode.config.compat import detection, plugin_config
from gpunode.config.compat.configmap import embedded_documents, select_document
from gpunode.config.compat.deployment import (
    read_deployment,
    read_plugin_profiles,
    translate_with_flags,
    with_mig_strategy,
)
from gpunode.config.compat.detection import FileFormat
from gpunode.config.compat.plugin_flags import FlagOverrides
from gpunode.config.profile import PROFILE_KEYS, find_contradictions, overlay
from gpunode.config.schema_reader import SchemaReader
from gpunode.config.yaml_nodes import children, filter_keys, make_mapping, non_empty
from gpunode.util.yamlfile import FileError, decode, parse_documents, read_bytes

SCHEMA = json.loads(SCHEMA_FILE.read_text())
PROFILE_SCHEMA = {**SCHEMA, "properties": {key: SCHEMA["properties"][key] for key in PROFILE_KEYS}}
MAX_PROFILES = SCHEMA["properties"]["profiles"]["maxProperties"]
# A config profile's name follows the rule for the keys of a ConfigMap.
PROFILE_NAME = r"[A-Za-z0-9_.-]{1,253}"

Values = dict[str, Any]


class ParsedConfig(NamedTuple):
    """The settings of a file under gpunode's keys, and the warnings about that file."""

    values: Values
    warnings: tuple[str, ...]


def read_config(path: Path) -> ParsedConfig:
    return _read_files(path, None)[0]


def import_config(path: Path, config_map: Path | None) -> ParsedConfig:
    """Parses a file for `gpunode config import`, which also states the plugin's MIG strategy.

    `config_map` is a file with the ConfigMap that Helm values or a ClusterPolicy refer to by name.
    """
    (values, warnings), file_format = _read_files(path, config_map)
    if file_format:
        values, more_warnings = with_mig_strategy(values, file_format, path)
        return ParsedConfig(values, warnings + more_warnings)
    if not values:
        raise FileError(
            f"{path}: the file holds no settings; if you exported it, check that the export worked"
        )
    return ParsedConfig(values, warnings)


def _read_files(path: Path, config_map: Path | None) -> tuple[ParsedConfig, FileFormat | None]:
    """Returns the settings and the imported format, which is None if every key is native."""
    reader = SchemaReader(path, SCHEMA, detection.TOP_KEYS)
    data = read_bytes(path)
    source, skipped_lines = plugin_config.find_in_log(decode(data, path)) or (data, 0)
    documents = list(parse_documents(source, path, skipped_lines))
    native_node, imported_node = _split(documents, SCHEMA)
    file_format = detection.detect_format(imported_node, bool(children(native_node)))
    is_plugin_file = file_format is FileFormat.PLUGIN_FILE
    node = select_document(documents, reader, ignore_rest=is_plugin_file)

    native = _read_native(native_node if file_format else node, SCHEMA, reader, "")
    deployment = read_deployment(imported_node, file_format, native, reader)
    overrides = deployment.overrides
    plugin_file = plugin_config.read(imported_node, reader) if is_plugin_file else {}
    imported = translate_with_flags(plugin_file, overrides, native, node, reader)
    imported_profiles, profiles_reader = read_plugin_profiles(
        deployment, config_map, node, reader, SCHEMA
    )
    native_profiles = native.pop("profiles", {})
    profile_nodes = imported_profiles | native_profiles
    if len(profile_nodes) > MAX_PROFILES:
        raise FileError(f"{path}: the file has more than the limit of {MAX_PROFILES} profiles")

    values = overlay(imported | deployment.profile_selection, native)
    profiles = {}
    for name, body in profile_nodes.items():
        is_imported = name not in native_profiles
        body_reader = profiles_reader if is_imported else reader
        profiles[name] = _read_profile(name, body, is_imported, overrides, native, body_reader)
    if profiles:
        values["profiles"] = profiles
    else:
        values.pop("profile_fallbacks", None)
    if (default := values.get("default_profile")) and default not in profiles:
        reader.add_error(node, "default_profile", f"there is no profile named {default}")
    reader.raise_errors()
    profiles_reader.raise_errors()
    warnings = tuple(dict.fromkeys((*reader.warnings, *profiles_reader.warnings)))
    return ParsedConfig(values, warnings), file_format if source is data else FileFormat.PLUGIN_LOG


def _split(documents: list[yaml.Node], schema: Values) -> tuple[yaml.Node, yaml.Node]:
    """Splits the first non-empty document into the keys that the schema has, and the rest."""
    node = next(iter(non_empty(documents)), make_mapping({}))
    if not isinstance(node, yaml.MappingNode):
        return node, make_mapping({})
    names = schema["properties"]
    return filter_keys(node, names.__contains__), filter_keys(node, lambda name: name not in names)


def _read_native(node: yaml.Node, schema: Values, reader: SchemaReader, key: str) -> Values:
    values = reader.read_document(node, schema, key)
    for name, reason in find_contradictions(values):
        reader.add_error(node, f"{key}.{name}".lstrip("."), reason)
    return values


def _read_profile(
    name: str,
    body: yaml.Node,
    is_imported: bool,
    overrides: FlagOverrides,
    top_level: Values,
    reader: SchemaReader,
) -> Values:
    """Returns the settings of one config profile, whose body is a mapping or YAML in a string.

    `is_imported` says that the profile comes from the plugin's ConfigMap. `top_level` has the
    native settings at the top of the file.
    """
    key = f"profiles.{name}"
    if not re.fullmatch(PROFILE_NAME, name):
        reader.add_error(body, key, "a name may contain only letters, digits, `-`, `_` and `.`")
    documents = embedded_documents(body, reader) if isinstance(body, yaml.ScalarNode) else [body]
    native_node, imported_node = _split(documents, PROFILE_SCHEMA)
    is_plugin_file = (
        bool(children(imported_node)) if is_imported else detection.is_plugin_file(imported_node)
    )
    node = select_document(documents, reader, ignore_rest=is_plugin_file)

    native = _read_native(native_node if is_plugin_file else node, PROFILE_SCHEMA, reader, key)
    if not is_plugin_file:
        return native
    plugin_file = plugin_config.read(imported_node, reader)
    values = translate_with_flags(plugin_file, overrides, native, node, reader)
    # Native keys at the top of the file override the plugin's variables in every profile too.
    from_variables = translate_with_flags({}, overrides, {}, node, reader)
    values = overlay(values, _restrict_to_keys(top_level, from_variables))
    # A plugin file that does not mention sharing means no sharing, so it inherits no pools.
    return overlay({"pools": [], **values}, native)


def _restrict_to_keys(values: Mapping[str, Any], template: Mapping[str, Any]) -> Values:
    """Returns the part of `values` whose keys `template` has too, at every depth."""
    return {
        key: _restrict_to_keys(value, template[key]) if isinstance(value, dict) else value
        for key, value in values.items()
        if key in template
    }
