"""The AMD part of a simulator profile."""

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
    """One AMD GPU of a simulator profile."""

    pci: PciDevice
    partitions: int = 1
    # These four values describe one partition.
    simd_count: int = 4
    simd_per_cu: int = 4
    vram_bytes: int | None = None
    gfx_target: int | None = None
    xgmi_hive: int | None = None
    # The content of its sysfs files, keyed by their path in its PCI directory.
    files: Mapping[str, str] = field(default_factory=dict)
    # gpu_metrics is given either as captured, in hexadecimal, or as a revision and named fields.
    table_bytes: str | None = None
    table_revision: str | None = None
    table: Mapping[str, list[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class AmdProfile:
    """The AMD GPUs of a simulator profile, and their driver's version."""

    gpus: tuple[AmdGpu, ...] = ()
    driver_version: str | None = None


def check(gpu: AmdGpu) -> None:
    """Raises ValueError for an invalid file name or table, which the schema cannot detect."""
    for name in gpu.files:
        is_directory = any(other.startswith(f"{name}/") for other in gpu.files)
        if is_directory or not FILE_NAME.fullmatch(name):
            raise ValueError(f"{name[:80]!r} cannot be a file of a GPU")
    try:
        table_of(gpu)
    except (KeyError, struct.error) as error:
        raise ValueError(f"the table of {gpu.pci.address} cannot be encoded: {error}") from None


def table_of(gpu: AmdGpu) -> bytes | None:
    """Returns the bytes of gpu_metrics. A per-partition field sets each one's first engine."""
    if gpu.table_revision is None:
        return bytes.fromhex(gpu.table_bytes) if gpu.table_bytes else None
    major, minor = map(int, gpu.table_revision.split("."))
    layout = LAYOUTS[major, minor]
    data = bytearray(b"\xff" * layout.size)
    HEADER.pack_into(data, 0, layout.size, major, minor)
    for name, values in gpu.table.items():
        offset, form = layout.fields.get(name) or layout.block_fields[name]
        item = struct.Struct(f"<{form.format[-1]}")
        is_board = name in layout.fields
        start = offset if is_board else layout.blocks_at + offset
        step = item.size if is_board else layout.block_size
        for position, value in enumerate(values):
            item.pack_into(data, start + position * step, value)
    return bytes(data)
