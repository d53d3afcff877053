"""Reads a ledger from its JSON, including one that a later release has written.

The checksum tells damage from novelty. In a file whose checksum is right, a value that we cannot
read costs only itself, and never a fault or a quarantine.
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
# The key in the file for each field that has a different name.
STORED_NAMES = {"topology": "makeup"}
# Past any count or time that we write, and within what a date can be made from.
MAX_NUMBER = 2**63
MAX_TIME = 2**37
UNREADABLE = (ValueError, TypeError, OverflowError, dacite.DaciteError)
# What an entry is taken to say where it cannot be read: the GPU stays out until it is released.
UNKNOWN_ENTRY = ActiveFault(
    problem_ids.GPU_UNKNOWN_FAULT, "", 0, Action.NONE, Withdrawal.UNTIL_RELEASE
)

Value = TypeVar("Value", ActiveFault, GpuRecord, HistoryEvent)


def decode(document: dict[str, Any]) -> tuple[int, Ledger]:
    """Returns the revision and the ledger. Raises ValueError if the file is damaged."""
    # Valid JSON may still have lost a fault to one flipped bit.
    if document.pop("crc32", None) != zlib.crc32(json.dumps(document).encode()):
        raise ValueError("its checksum is wrong")
    try:
        ledger = dacite.from_dict(Ledger, document | {"records": [], "history": []}, _CONFIG)
        records = tuple(map(_record, document.get("records", ())))
        history = tuple(filter(None, map(_line, document.get("history", ()))))
        revision = _integer(int(document.get("revision", "")))
    except UNREADABLE as error:
        raise ValueError(str(error)) from error
    return revision, replace(ledger, records=records, history=history)


def _record(data: Any) -> GpuRecord:
    if not isinstance(data, dict):
        raise ValueError("a record is not an object")
    # Without these, nobody could tell whose faults they are.
    owner = dacite.from_dict(GpuRecord, {key: data.get(key) for key in ("vendor", "id")})
    entries = tuple(_filled(UNKNOWN_ENTRY, each) for each in data.get("entries", ()))
    return replace(_filled(owner, data | {"entries": []}), entries=entries)


def _line(data: Any) -> HistoryEvent | None:
    """Returns a line of the history, or None if it is of a kind that we do not know."""
    if not isinstance(data, dict) or data.get("kind") not in list(EventKind):
        return None
    return _filled(HistoryEvent(EventKind.EVENT, "", "", 0, 0), data)


def _filled(defaults: Value, data: Any) -> Value:
    """Returns `defaults` with each field replaced that can be read from `data`."""
    if not isinstance(data, dict):
        return defaults
    data = data | {name: data[key] for name, key in STORED_NAMES.items() if key in data}
    with contextlib.suppress(*UNREADABLE):
        return dacite.from_dict(type(defaults), vars(defaults) | data, _CONFIG)
    value = defaults
    for name in vars(defaults).keys() & data.keys():
        with contextlib.suppress(*UNREADABLE):
            value = dacite.from_dict(type(value), vars(value) | {name: data[name]}, _CONFIG)
    return value


def _integer(number: int) -> int:
    if abs(number) >= MAX_NUMBER:
        raise ValueError("a number is out of range")
    return number


def _time(number: float) -> float:
    if not math.isfinite(number) or abs(number) > MAX_TIME:
        raise ValueError("a time is out of range")
    return float(number)


_CONFIG = dacite.Config(cast=[Enum, tuple], type_hooks={int: _integer, float: _time})
