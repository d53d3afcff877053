"""The AMD share of a profile."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpunode.model import PciDevice
from gpunode.vendors.amd.layouts import LAYOUTS
from gpunode.vendors.amd.table import HEADER

FILE_NAME = re.compile(r"(?!drm\b|driver$)\w+(/\w+){0,6}")


@dataclass(frozen=True)
class AmdGpu:
    pci: PciDevice
    partitions: int = 1
    # These four are each partition's.
    simd_count: int = 4
    simd_per_cu: int = 4
    vram_bytes: int | None = None
    gfx_target: int | None = None
    xgmi_hive: int | None = None
    # By their paths in its PCI directory.
    files: Mapping[str, str] = field(default_factory=dict)
    # The table as it was captured, in hexadecimal. Or its revision, and its fields by their names.
    table_bytes: str | None = None
    table_revision: str | None = None
    table: Mapping[str, list[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class AmdProfile:
    gpus: tuple[AmdGpu, ...] = ()
    driver_version: str | None = None


def check(gpu: AmdGpu) -> None:
    """Raises ValueError for what no schema can see."""
    for name in gpu.files:
        is_directory = any(other.startswith(f"{name}/") for other in gpu.files)
        if is_directory or not FILE_NAME.fullmatch(name):
            raise ValueError(f"{name[:80]!r} cannot be a file of a GPU")
    try:
        table_of(gpu)
    except (KeyError, struct.error) as error:
        raise ValueError(f"the table of {gpu.pci.address} has no room for {error}") from None


def table_of(gpu: AmdGpu) -> bytes | None:
    """A field of the partitions' blocks has a value for each partition's first engine."""
    if gpu.table_revision is None:
        return bytes.fromhex(gpu.table_bytes) if gpu.table_bytes else None
    major, minor = map(int, gpu.table_revision.split("."))
    layout = LAYOUTS[major, minor]
    data = bytearray(b"\xff" * layout.size)
    HEADER.pack_into(data, 0, layout.size, major, minor)
    for name, values in gpu.table.items():
        offset, form = layout.fields.get(name) or layout.block_fields[name]
        one = struct.Struct(f"<{form.format[-1]}")
        is_board = name in layout.fields
        start, step = (
            (offset, one.size) if is_board else (layout.blocks_at + offset, layout.block_size)
        )
        for position, value in enumerate(values):
            one.pack_into(data, start + position * step, value)
    return bytes(data)
