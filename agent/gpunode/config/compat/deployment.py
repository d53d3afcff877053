"""Reads how NVIDIA's device plugin was deployed, from a file in any of the detected formats.

In this module, `native` holds the settings that the same file gives under gpunode's own keys.
"""

from pathlib import Path
from typing import Any

import yaml

from gpunode.config import suggestions
from gpunode.config.compat import helm, plugin_config
from gpunode.config.compat.configmap import read_config_map, select_document
from gpunode.config.compat.detection import KINDS, FileFormat, detect_format
from gpunode.config.compat.helm import PluginDeployment
from gpunode.config.compat.plugin_flags import FlagOverrides
from gpunode.config.schema_reader import SchemaReader
from gpunode.config.yaml_nodes import children
from gpunode.util.text import printable
from gpunode.util.yamlfile import FileError, parse_documents, read_bytes

AMBIGUOUS_CHART = (
    "these values fit both the device plugin's chart and gpu-operator's, which have different "
    "default MIG strategies; add `migStrategy: none` if they are the plugin's, or "
    "`mig: {strategy: single}` if they are gpu-operator's"
)
VARIABLES_UNKNOWN = (
    "this file does not show the plugin's environment variables, which override it. For example, "
    "gpu-operator sets MIG_STRATEGY=single by default. If Helm or gpu-operator ran the plugin, "
    "import the Helm values, the ClusterPolicy or the plugin's log instead"
)

Values = dict[str, Any]


def read_deployment(
    node: yaml.Node, file_format: FileFormat | None, native: Values, reader: SchemaReader
) -> PluginDeployment:
    """Returns the flags and config profiles that a file gives the plugin, which may be none."""
    if file_format is FileFormat.EITHER_CHART and "mig_strategy" not in native:
        reader.add_error(node, "", AMBIGUOUS_CHART)
    if file_format is FileFormat.OTHER_MANIFEST:
        kind = children(node)["kind"]
        if suggestion := suggestions.find_misspelling(str(kind.value), KINDS):
            reader.add_error(kind, "kind", f"unknown kind; did you mean {suggestion}?")
        else:
            reader.add_error(kind, "kind", "the manifest must be one ConfigMap or ClusterPolicy")
    if file_format in (FileFormat.PLUGIN_CHART, FileFormat.EITHER_CHART):
        return helm.read_plugin_chart(node, reader)
    overridden = {"MIG_STRATEGY"} if "mig_strategy" in native else set()
    if file_format is FileFormat.OPERATOR_CHART:
        return helm.read_operator_chart(node, reader, overridden)
    if file_format is FileFormat.CLUSTER_POLICY:
        return helm.read_cluster_policy(node, reader, overridden)
    is_config_map = file_format is FileFormat.CONFIG_MAP
    profiles = read_config_map(node, reader, plugin_config.KEYS).files if is_config_map else {}
    return PluginDeployment(FlagOverrides(node, reader), {}, profiles, None)


def read_plugin_profiles(
    deployment: PluginDeployment,
    config_map_file: Path | None,
    node: yaml.Node,
    reader: SchemaReader,
    native_schema: Values,
) -> tuple[dict[str, yaml.Node], SchemaReader]:
    """Returns the plugin's config profiles, and the reader of the file that contains them.

    They are in `config_map_file` if the deployment only names its ConfigMap.
    """
    wanted = deployment.config_map_name
    if config_map_file is None:
        if wanted:
            reason = (
                f"the profiles are in the ConfigMap {wanted}; save it to a file, and combine the "
                "two with `gpunode config import THIS_FILE CONFIGMAP_FILE`"
            )
            reader.add_error(node, "config.name", reason)
            reader.raise_errors()
        return deployment.profiles, reader
    if not wanted:
        raise FileError(
            f"{reader.path}: this file refers to no separate ConfigMap, so {config_map_file} "
            "cannot be used; the Helm values or the ClusterPolicy must come first"
        )
    config_map_reader = SchemaReader(config_map_file, native_schema)
    documents = list(parse_documents(read_bytes(config_map_file), config_map_file))
    document = select_document(documents, config_map_reader, ignore_rest=False)
    if detect_format(document) is FileFormat.CONFIG_MAP:
        name, files = read_config_map(document, config_map_reader, plugin_config.KEYS)
        if name in (wanted, None):
            return files, config_map_reader
    reason = f"this is not the ConfigMap {wanted}, which {reader.path} refers to"
    raise FileError(printable(f"{config_map_file}: {reason}"))


def translate_with_flags(
    plugin_file: Values,
    overrides: FlagOverrides,
    native: Values,
    node: yaml.Node,
    reader: SchemaReader,
) -> Values:
    """Returns the plugin's config file under gpunode's keys, with the plugin's flags applied."""
    values = plugin_config.translate(overrides.apply_to(plugin_file, node, reader), node, reader)
    if "pools" in native and "pools" in values:
        reason = "use either `pools` or NVIDIA's `resources` and `sharing`, not both"
        reader.add_error(node, "pools", reason)
    return values


def with_mig_strategy(
    values: Values, file_format: FileFormat, path: Path
) -> tuple[Values, tuple[str, ...]]:
    """Returns the values with an explicit MIG strategy, or a warning if the format cannot tell."""
    if file_format in (FileFormat.PLUGIN_FILE, FileFormat.CONFIG_MAP):
        return values, (f"{path}: {VARIABLES_UNKNOWN}",)
    return {"mig_strategy": "none", **values}, ()
