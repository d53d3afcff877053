"""MIG layouts in mig-parted's format: the file itself, or gpu-operator's ConfigMap of it."""

import difflib
import json
import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from gpunode.config import manifests
from gpunode.config.document import Reader, children
from gpunode.util.text import listed, printable
from gpunode.util.yamlfile import FileError, parse_documents, read_bytes

log = logging.getLogger(__name__)

SCHEMA_FILE = Path(__file__).with_name("mig.schema.json")
PROFILE = r"([1-9]c\.)?[1-9]g\.[0-9]{1,4}gb([+-][a-z.]{1,12})?"


@dataclass(frozen=True)
class LayoutEntry:
    # None: all of them.
    indexes: frozenset[int] | None
    # Each is a PCI device and vendor ID as one number, and maybe the subsystem's.
    models: tuple[tuple[int, ...], ...]
    is_enabled: bool
    devices: Mapping[str, int]

    def selects(self, index: int, ids: tuple[int, int]) -> bool:
        is_model = not self.models or any(ids[: len(each)] == each for each in self.models)
        return is_model and (self.indexes is None or index in self.indexes)


def read_layout(path: Path, name: str | None) -> list[LayoutEntry]:
    """A file with one layout needs no name."""
    schema = json.loads(SCHEMA_FILE.read_text())
    reader = Reader(path, schema)
    document = reader.like_go(schema, allow_unknown=False).read_document(_file(reader), schema)
    for warning in reader.warnings:
        log.warning("warning: %s", warning)
    layouts = document["mig-configs"]
    name = next(iter(layouts)) if name is None and len(layouts) == 1 else name
    if name not in layouts:
        close = difflib.get_close_matches((name or "")[:80], layouts, 5) or list(layouts)
        problem = "name one of its layouts" if name is None else f"it has no layout {name[:80]!r}"
        raise FileError(printable(f"{path}: {problem}; there are {listed(close) or 'none'}"))
    return [_entry(each, f"{path}: {name}[{at}]") for at, each in enumerate(layouts[name])]


def _file(reader: Reader) -> yaml.Node:
    """mig-parted's own document, taken out of its ConfigMap if it is in one."""
    documents = list(parse_documents(read_bytes(reader.path), reader.path))
    if any("kind" in children(each) for each in documents):
        config_map = manifests.first_of(documents, reader, ignore_rest=False)
        documents = manifests.documents_in(manifests.only_file(config_map, reader), reader)
    return manifests.first_of(documents, reader, ignore_rest=True)


def _entry(values: Mapping[str, Any], place: str) -> LayoutEntry:
    devices = {name: count for name, count in values.get("mig-devices", {}).items() if count}
    if odd := [name for name in devices if not re.fullmatch(PROFILE, name)]:
        raise FileError(printable(f"{place}: {odd[0][:40]!r} is no profile, such as 1g.10gb"))
    if devices and not values["mig-enabled"]:
        raise FileError(printable(f"{place}: it has mig-devices, and mig-enabled is false"))
    indexes = None if "all" in values["devices"] else frozenset(map(int, values["devices"]))
    filters = (each.split(":") for each in values.get("device-filter", ()))
    models = tuple(tuple(int(part, 16) for part in each) for each in filters)
    counts: Counter[str] = Counter()
    for name, count in devices.items():
        counts[re.sub(r"^(.)c\.(?=\1g)", "", name)] += count  # 3c.3g.20gb is 3g.20gb.
    return LayoutEntry(indexes, models, values["mig-enabled"], dict(counts))
