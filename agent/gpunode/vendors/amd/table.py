"""Parses the binary `gpu_metrics` table. No input makes it raise."""

import struct
from dataclasses import dataclass

from gpunode.vendors.amd.layouts import LAYOUTS, PARTITIONS, TAGGED, TAGS, Fields

HEADER = struct.Struct("<HBB")
COUNT, TAG = struct.Struct("<I"), struct.Struct("<Q")
TAG_TYPES = "BbHhIiQq"

# Each field has one value, or one for each engine or link. None means "not available".
Values = dict[str, list[int | None]]


@dataclass(frozen=True)
class Table:
    """The values of the whole GPU, and those of each partition."""

    board: Values
    partitions: tuple[Values, ...] = ()


def parse_table(data: bytes) -> Table | None:
    """Returns the table, or None if its revision is unknown or it is truncated."""
    try:
        size, *revision = HEADER.unpack_from(data)
        if tuple(revision) == TAGGED:
            return Table(_tagged(data[:size]))
    except (struct.error, IndexError):
        return None
    layout = LAYOUTS.get((revision[0], revision[1]))
    # If a known revision has another size, its fields have moved.
    if layout is None or not layout.size == size <= len(data):
        return None
    starts = range(PARTITIONS) if layout.block_fields else ()
    blocks = (data[layout.blocks_at + position * layout.block_size :] for position in starts)
    return Table(
        _read(data, layout.fields), tuple(_read(block, layout.block_fields) for block in blocks)
    )


def _read(data: bytes, fields: Fields) -> Values:
    return {name: _unpack(data, offset, form) for name, (offset, form) in fields.items()}


def _unpack(data: bytes, offset: int, form: struct.Struct) -> list[int | None]:
    """Returns a field's values, with None for all ones, which means "not available" here."""
    all_ones = form.unpack(b"\xff" * form.size)[:1]
    return [None if value in all_ones else value for value in form.unpack_from(data, offset)]


def _tagged(data: bytes) -> Values:
    """Parses revision 1.9, in which a tag gives each field's number, type and count."""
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
