"""Reads MIG layouts in mig-parted's format, from its file or from gpu-operator's ConfigMap."""

import difflib
import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from gpunode.config.compat import configmap, load_schema
from gpunode.config.schema_reader import SchemaReader
from gpunode.config.yaml_nodes import children
from gpunode.util.text import listed, printable
from gpunode.util.yamlfile import FileError, parse_documents, read_bytes

log = logging.getLogger(__name__)

MIG_PROFILE = r"([1-9]c\.)?[1-9]g\.[0-9]{1,4}gb([+-][a-z.]{1,12})?"


@dataclass(frozen=True)
class LayoutEntry:
    """One entry of a MIG layout: the GPUs that it selects, and the MIG devices that they get."""

    # None selects every GPU.
    indexes: frozenset[int] | None
    # Each model is a PCI device and vendor ID as one number, optionally followed by the subsystem's
    # IDs in the same form. An empty tuple selects every model.
    models: tuple[tuple[int, ...], ...]
    is_enabled: bool
    # This is the number of MIG devices to create, by MIG profile.
    devices: Mapping[str, int]

    def selects(self, index: int, ids: tuple[int, int]) -> bool:
        """Returns whether the entry applies to the GPU with this index and these PCI IDs."""
        is_model = not self.models or any(ids[: len(model)] == model for model in self.models)
        return is_model and (self.indexes is None or index in self.indexes)


def read_layout(path: Path, name: str | None) -> list[LayoutEntry]:
    """Returns the entries of the named layout. `name` may be None if the file has only one."""
    schema = load_schema("mig_parted")
    reader = SchemaReader(path, schema)
    document = reader.for_go_program(schema, allow_unknown=False).read_document(
        _layouts_document(reader), schema
    )
    for warning in reader.warnings:
        log.warning("warning: %s", warning)
    layouts = document["mig-configs"]
    name = next(iter(layouts)) if name is None and len(layouts) == 1 else name
    if name not in layouts:
        similar = difflib.get_close_matches((name or "")[:80], layouts, 5) or list(layouts)
        problem = (
            "name one of its layouts" if name is None else f"the file has no layout {name[:80]!r}"
        )
        raise FileError(printable(f"{path}: {problem}; there are {listed(similar) or 'none'}"))
    return [
        _build_entry(entry, f"{path}: {name}[{index}]") for index, entry in enumerate(layouts[name])
    ]


def _layouts_document(reader: SchemaReader) -> yaml.Node:
    """Returns mig-parted's document, taken out of its ConfigMap if it is in one."""
    documents = list(parse_documents(read_bytes(reader.path), reader.path))
    if any("kind" in children(document) for document in documents):
        config_map = configmap.select_document(documents, reader, ignore_rest=False)
        documents = configmap.embedded_documents(configmap.only_file(config_map, reader), reader)
    return configmap.select_document(documents, reader, ignore_rest=True)


def _build_entry(values: Mapping[str, Any], location: str) -> LayoutEntry:
    devices = {name: count for name, count in values.get("mig-devices", {}).items() if count}
    if invalid := [name for name in devices if not re.fullmatch(MIG_PROFILE, name)]:
        reason = f"{invalid[0][:40]!r} is not a MIG profile, such as 1g.10gb"
        raise FileError(printable(f"{location}: {reason}"))
    if devices and not values["mig-enabled"]:
        reason = "mig-devices is set although mig-enabled is false; change one of them"
        raise FileError(printable(f"{location}: {reason}"))
    indexes = None if "all" in values["devices"] else frozenset(map(int, values["devices"]))
    filters = (ids.split(":") for ids in values.get("device-filter", ()))
    models = tuple(tuple(int(part, 16) for part in ids) for ids in filters)
    counts: Counter[str] = Counter()
    for name, count in devices.items():
        # A compute instance that fills its GPU instance has two names: 3c.3g.20gb and 3g.20gb.
        counts[re.sub(r"^(.)c\.(?=\1g)", "", name)] += count
    return LayoutEntry(indexes, models, values["mig-enabled"], dict(counts))
