"""Parses the `gpu_metrics` table. Any bytes give a table or None."""

import struct
from dataclasses import dataclass

from gpunode.vendors.amd.layouts import LAYOUTS, PARTITIONS, TAGGED, TAGS, Fields

HEADER = struct.Struct("<HBB")
COUNT, TAG = struct.Struct("<I"), struct.Struct("<Q")
TAG_TYPES = "BbHhIiQq"

# Each field is a list, of one value or of one for each engine or link. None: not available.
Values = dict[str, list[int | None]]


@dataclass(frozen=True)
class Table:
    board: Values
    partitions: tuple[Values, ...] = ()


def parse_table(data: bytes) -> Table | None:
    """None for a revision that we do not know, and for a table that is cut short."""
    try:
        size, *revision = HEADER.unpack_from(data)
        if tuple(revision) == TAGGED:
            return Table(_tagged(data[:size]))
    except (struct.error, IndexError):
        return None
    layout = LAYOUTS.get((revision[0], revision[1]))
    # Under a known number, another size means that the fields have moved.
    if layout is None or not layout.size == size <= len(data):
        return None
    starts = range(PARTITIONS) if layout.block_fields else ()
    blocks = (data[layout.blocks_at + each * layout.block_size :] for each in starts)
    return Table(_read(data, layout.fields), tuple(_read(b, layout.block_fields) for b in blocks))


def _read(data: bytes, fields: Fields) -> Values:
    return {name: _unpack(data, offset, form) for name, (offset, form) in fields.items()}


def _unpack(data: bytes, offset: int, form: struct.Struct) -> list[int | None]:
    all_ones = form.unpack(b"\xff" * form.size)[:1]
    return [None if value in all_ones else value for value in form.unpack_from(data, offset)]


def _tagged(data: bytes) -> Values:
    [count], offset = COUNT.unpack_from(data, HEADER.size), HEADER.size + COUNT.size
    values: Values = {}
    for _ in range(count):
        [tag] = TAG.unpack_from(data, offset)
        instances, field, kind = tag & 0x3FF, tag >> 10 & 0x3FF, tag >> 20 & 0xF
        form = struct.Struct(f"<{instances}{TAG_TYPES[kind]}")
        unpacked = _unpack(data, offset + TAG.size, form)
        if field in TAGS:
            values[TAGS[field]] = unpacked
        offset += TAG.size + form.size
    return values
