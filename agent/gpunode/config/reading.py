"""Reads a file in our format, NVIDIA's or both, and gives it back in ours alone."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from gpunode.config import charts, manifests, nvidia, profile, spelling, wrappers
from gpunode.config.charts import Deployment
from gpunode.config.document import Reader, children, filtered, mapping_of
from gpunode.config.overrides import Overrides
from gpunode.config.settings import SCHEMA_FILE
from gpunode.config.wrappers import Format
from gpunode.util.text import printable
from gpunode.util.yamlfile import FileError, decode, is_null, parse_documents, read_bytes

SCHEMA = json.loads(SCHEMA_FILE.read_text())
PROFILE_SCHEMA = {**SCHEMA, "properties": {key: SCHEMA["properties"][key] for key in profile.KEYS}}
MAX_PROFILES = SCHEMA["properties"]["profiles"]["maxProperties"]
# A ConfigMap's key.
PROFILE_NAME = r"[A-Za-z0-9_.-]{1,253}"
EITHER_CHART = (
    "these values fit both the device plugin's chart and the operator's, whose MIG strategies "
    "differ by default; add `migStrategy: none` for the plugin's, or `mig: {strategy: single}` "
    "for the operator's"
)
VARIABLES_UNKNOWN = (
    "this file does not show the plugin's variables, which won over it, and gpu-operator sets "
    "MIG_STRATEGY=single by default. If Helm or the operator ran the plugin, import the Helm "
    "values, the ClusterPolicy or the plugin's log"
)

Values = dict[str, Any]


class Reading(NamedTuple):
    values: Values
    warnings: tuple[str, ...]


def read_config(path: Path) -> Reading:
    return _read_files(path, None)[0]


def import_config(path: Path, config_map: Path | None) -> Reading:
    """Like `read_config`, but it states the plugin's MIG strategy or warns that it cannot.

    `config_map` holds the ConfigMap that Helm values or a ClusterPolicy refer to by name.
    """
    (values, warnings), kind = _read_files(path, config_map)
    if not values and not kind:
        raise FileError(f"{path}: holds no settings; if it was exported, see whether that failed")
    if kind in (Format.PLUGIN_FILE, Format.CONFIG_MAP):
        warnings += (f"{path}: {VARIABLES_UNKNOWN}",)
    elif kind:
        values = {"mig_strategy": "none", **values}
    return Reading(values, warnings)


def _read_files(path: Path, config_map: Path | None) -> tuple[Reading, Format | None]:
    reader = Reader(path, SCHEMA, wrappers.TOP_KEYS)
    data = read_bytes(path)
    source, skipped_lines = nvidia.in_log(decode(data, path)) or (data, 0)
    documents = list(parse_documents(source, path, skipped_lines))
    ours, theirs = _split(_first_filled(documents), SCHEMA)
    kind = wrappers.format_of(theirs, is_beside_ours=bool(children(ours)))
    node = manifests.first_of(documents, reader, ignore_rest=kind is Format.PLUGIN_FILE)

    own = _read_own(ours if kind else node, SCHEMA, reader, "")
    deployment = _read_deployment(theirs, kind, own, reader)
    file = nvidia.read(theirs, reader) if kind is Format.PLUGIN_FILE else {}
    foreign = _translate(file, deployment.overrides, own, node, reader)
    bodies, bodies_reader = _their_profiles(deployment, config_map, node, reader)
    own_bodies = own.pop("profiles", {})
    if len(bodies | own_bodies) > MAX_PROFILES:
        raise FileError(f"{path}: more than the limit of {MAX_PROFILES} profiles")

    values = profile.overlaid(foreign | deployment.choice, own)
    profiles = {}
    for name, body in (bodies | own_bodies).items():
        is_theirs = name not in own_bodies
        profiles[name] = _read_profile(
            name, body, is_theirs, deployment.overrides, own, bodies_reader if is_theirs else reader
        )
    if profiles:
        values["profiles"] = profiles
    else:
        values.pop("profile_fallbacks", None)
    if (default := values.get("default_profile")) and default not in profiles:
        reader.refuse(node, "default_profile", f"there is no profile {default}")
    reader.raise_mistakes()
    bodies_reader.raise_mistakes()
    warnings = tuple(dict.fromkeys((*reader.warnings, *bodies_reader.warnings)))
    return Reading(values, warnings), kind if source is data else Format.PLUGIN_LOG


def _first_filled(documents: list[yaml.Node]) -> yaml.Node:
    return next((each for each in documents if not is_null(each)), mapping_of({}))


def _split(node: yaml.Node, schema: Values) -> tuple[yaml.Node, yaml.Node]:
    """A mapping's keys that are ours, and the rest."""
    if not isinstance(node, yaml.MappingNode):
        return node, mapping_of({})
    names = schema["properties"]
    return filtered(node, names.__contains__), filtered(node, lambda name: name not in names)


def _read_own(node: yaml.Node, schema: Values, reader: Reader, key: str) -> Values:
    own = reader.read_document(node, schema, key)
    for name, reason in profile.contradictions(own):
        reader.refuse(node, f"{key}.{name}".lstrip("."), reason)
    return own


def _read_deployment(
    node: yaml.Node, kind: Format | None, own: Values, reader: Reader
) -> Deployment:
    if kind is Format.EITHER_CHART and "mig_strategy" not in own:
        reader.refuse(node, "", EITHER_CHART)
    if kind is Format.OTHER_MANIFEST:
        value = children(node)["kind"]
        meant = spelling.misspelt(str(value.value), wrappers.KINDS)
        reason = f"did you mean {meant}?" if meant else "give one ConfigMap or ClusterPolicy"
        reader.refuse(value, "kind", reason)
    if kind in (Format.PLUGIN_CHART, Format.EITHER_CHART):
        return charts.read_plugin_chart(node, reader)
    decided = {"MIG_STRATEGY"} if "mig_strategy" in own else set()
    if kind is Format.OPERATOR_CHART:
        return charts.read_operator_chart(node, reader, decided)
    if kind is Format.CLUSTER_POLICY:
        return charts.read_cluster_policy(node, reader, decided)
    is_config_map = kind is Format.CONFIG_MAP
    profiles = manifests.read_config_map(node, reader, nvidia.KEYS).files if is_config_map else {}
    return Deployment(Overrides(node, reader), {}, profiles, None)


def _their_profiles(
    deployment: Deployment, path: Path | None, node: yaml.Node, reader: Reader
) -> tuple[dict[str, yaml.Node], Reader]:
    """The profiles of NVIDIA's plugin, and the reader of the file that they are written in."""
    wanted = deployment.config_map
    if path is None:
        if wanted:
            advice = "`gpunode config import THIS_FILE CONFIGMAP_FILE` combines the two"
            reader.refuse(
                node, "config.name", f"the profiles are in the ConfigMap {wanted}; {advice}"
            )
            reader.raise_mistakes()
        return deployment.profiles, reader
    if not wanted:
        raise FileError(
            f"{reader.path}: refers to no ConfigMap outside it, so {path} has no use; "
            "the Helm values or the ClusterPolicy come first"
        )
    other = Reader(path, SCHEMA)
    documents = list(parse_documents(read_bytes(path), path))
    document = manifests.first_of(documents, other, ignore_rest=False)
    if wrappers.format_of(document) is Format.CONFIG_MAP:
        name, files = manifests.read_config_map(document, other, nvidia.KEYS)
        if name in (wanted, None):
            return files, other
    raise FileError(printable(f"{path}: not the ConfigMap {wanted}, which {reader.path} names"))


def _translate(
    file: Values, overrides: Overrides, own: Values, node: yaml.Node, reader: Reader
) -> Values:
    """The plugin's file in our keys, once its variables have had their effect."""
    values = nvidia.translate(overrides.applied_to(file, node, reader), node, reader)
    if "pools" in own and "pools" in values:
        reader.refuse(node, "pools", "give these or NVIDIA's `resources` and `sharing`, not both")
    return values


def _read_profile(
    name: str, body: yaml.Node, is_theirs: bool, overrides: Overrides, top: Values, reader: Reader
) -> Values:
    """`is_theirs` says that it is from the plugin's ConfigMap. `top` has our keys around it."""
    key = f"profiles.{name}"
    if not re.fullmatch(PROFILE_NAME, name):
        reader.refuse(body, key, "a name has only letters, digits, `-`, `_` and `.`")
    documents = (
        manifests.documents_in(body, reader) if isinstance(body, yaml.ScalarNode) else [body]
    )
    ours, theirs = _split(_first_filled(documents), PROFILE_SCHEMA)
    has_file = bool(children(theirs)) if is_theirs else wrappers.is_plugin_file(theirs)
    node = manifests.first_of(documents, reader, ignore_rest=has_file)

    own = _read_own(ours if has_file else node, PROFILE_SCHEMA, reader, key)
    if not has_file:
        return own
    values = _translate(nvidia.read(theirs, reader), overrides, own, node, reader)
    # Our keys at the top of the file win over the variables, in a profile as they do outside.
    variables = _translate({}, overrides, {}, node, reader)
    values = profile.overlaid(values, _also_in(top, variables))
    # NVIDIA's file says all there is to say about sharing, even by its silence.
    return profile.overlaid({"pools": [], **values}, own)


def _also_in(values: Mapping[str, Any], other: Mapping[str, Any]) -> Values:
    """The part of `values` whose keys `other` has too."""
    return {
        key: _also_in(value, other[key]) if isinstance(value, dict) else value
        for key, value in values.items()
        if key in other
    }
