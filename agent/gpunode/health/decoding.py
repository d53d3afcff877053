"""Decodes a ledger from JSON, including a ledger that a later version has written.

The checksum distinguishes a damaged file from one with unknown content. If the checksum is right,
a value that cannot be read is replaced by a default, and no fault or quarantine is ever dropped.
"""

import contextlib
import json
import math
import zlib
from dataclasses import replace
from enum import Enum
from typing import Any, TypeVar

import dacite

from gpunode.health.ledger import ActiveFault, GpuRecord, Ledger
from gpunode.model import Action, EventKind, HistoryEvent, Withdrawal, problem_ids

FORMAT = 1
# The key in the file for each field that has a different name, in any dataclass of the ledger.
STORED_NAMES = {
    "topology": "makeup",
    "faults": "entries",
    "recent_events": "heard",
    "unmatched_events": "awaited",
}
# These exceed any count or time that gpunode writes, and a date can still be made from MAX_TIME.
MAX_NUMBER = 2**63
MAX_TIME = 2**37
DECODING_ERRORS = (ValueError, TypeError, OverflowError, dacite.DaciteError)
# The defaults for a fault that cannot be read. They withdraw the GPU until it is released.
UNKNOWN_FAULT = ActiveFault(
    problem_ids.GPU_UNKNOWN_FAULT, "", 0, Action.NONE, Withdrawal.UNTIL_RELEASE
)

Value = TypeVar("Value", ActiveFault, GpuRecord, HistoryEvent)


def decode(document: dict[str, Any]) -> tuple[int, Ledger]:
    """Returns the revision and the ledger. Raises ValueError if the file is damaged."""
    # One flipped bit can lose a fault and still leave valid JSON.
    if document.pop("crc32", None) != zlib.crc32(json.dumps(document).encode()):
        raise ValueError("its checksum is wrong")
    try:
        ledger = dacite.from_dict(Ledger, document | {"records": [], "history": []}, _CONFIG)
        records = tuple(map(_decode_record, document.get("records", ())))
        history = tuple(filter(None, map(_decode_event, document.get("history", ()))))
        revision = _checked_integer(int(document.get("revision", "")))
    except DECODING_ERRORS as error:
        raise ValueError(str(error)) from error
    return revision, replace(ledger, records=records, history=history)


def _decode_record(data: Any) -> GpuRecord:
    if not isinstance(data, dict):
        raise ValueError("a record is not an object")
    # The vendor and the ID have no defaults, because they say which GPU the faults belong to.
    defaults = dacite.from_dict(GpuRecord, {key: data.get(key) for key in ("vendor", "id")})
    faults_key = _stored_name("faults")
    faults = tuple(_decode_fields(UNKNOWN_FAULT, fault) for fault in data.get(faults_key, ()))
    return replace(_decode_fields(defaults, data | {faults_key: []}), faults=faults)


def _decode_event(data: Any) -> HistoryEvent | None:
    """Returns a history event, or None if its kind is unknown."""
    if not isinstance(data, dict) or data.get("kind") not in list(EventKind):
        return None
    return _decode_fields(HistoryEvent(EventKind.EVENT, "", "", 0, 0), data)


def _decode_fields(defaults: Value, data: Any) -> Value:
    """Returns `defaults`, with every field that can be read from `data` replaced."""
    if not isinstance(data, dict):
        return defaults
    values = {_stored_name(name): value for name, value in vars(defaults).items()}
    with contextlib.suppress(*DECODING_ERRORS):
        return dacite.from_dict(type(defaults), values | data, _CONFIG)
    decoded = defaults
    for key in values.keys() & data.keys():
        with contextlib.suppress(*DECODING_ERRORS):
            decoded = dacite.from_dict(type(defaults), values | {key: data[key]}, _CONFIG)
            values[key] = data[key]
    return decoded


def _stored_name(name: str) -> str:
    return STORED_NAMES.get(name, name)


def _checked_integer(number: int) -> int:
    if abs(number) >= MAX_NUMBER:
        raise ValueError("a number is out of range")
    return number


def _checked_time(number: float) -> float:
    if not math.isfinite(number) or abs(number) > MAX_TIME:
        raise ValueError("a time is out of range")
    return float(number)


_CONFIG = dacite.Config(
    cast=[Enum, tuple],
    type_hooks={int: _checked_integer, float: _checked_time},
    convert_key=_stored_name,
)
