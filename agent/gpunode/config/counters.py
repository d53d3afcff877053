"""Reads dcgm-exporter's counters file: as shipped, from a spreadsheet, or in its ConfigMap."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from gpunode.config import manifests
from gpunode.config.document import Reader, mapping_of
from gpunode.config.metrics import Counter
from gpunode.util.text import printable
from gpunode.util.yamlfile import (
    LINE_END,
    FileError,
    decode,
    lines_before_text,
    parse_yaml,
    read_bytes,
)

KINDS = ("gauge", "counter", "label")
FIELD = re.compile(r"dcgm_[a-z0-9_]{1,100}", re.I | re.A)
# A spreadsheet may quote a whole row, and a copy from a web page brings a fence or a table's bar.
COMMENT = re.compile(r"""[\s"']*(#|```|sep=.$|[\s,;|"-]*$)""")
CONFIG_MAP = re.compile(r"""(?:^|[\r\n{,])[ \t]*["']?kind["']?:\s*["']?ConfigMap\b""")
MAX_COUNTERS = 500


def read_counters(path: Path) -> tuple[Counter, ...]:
    counters: dict[str, Counter] = {}
    for number, line in _lines(path):
        if COMMENT.match(line):
            continue
        try:
            counter = _parse(line, is_first=not counters)
            if counter and counters.setdefault(counter.field, counter).kind != counter.kind:
                raise ValueError(f"{counter.field} is there twice, with different types")
        except (ValueError, csv.Error) as error:
            raise FileError(printable(f"{path}:{number}: {error}")) from None
        if len(counters) > MAX_COUNTERS:
            raise FileError(f"{path}: more than the limit of {MAX_COUNTERS} fields")
    if not counters:
        raise FileError(f"{path}: names no field, as `DCGM_FI_DEV_GPU_TEMP, gauge, Heat` would")
    return tuple(counters.values())


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    data = read_bytes(path)
    text, skipped_lines = decode(data, path), 0
    if CONFIG_MAP.search(text):
        body = manifests.only_file(parse_yaml(data, path) or mapping_of({}), Reader(path, {}))
        text, skipped_lines = body.value.removeprefix("\ufeff"), lines_before_text(body)
    return enumerate(LINE_END.split(text), skipped_lines + 1)


def _parse(line: str, is_first: bool) -> Counter | None:
    """None for a title or a header above the first field."""
    # No field's name holds a separator, so the first one in the line is the file's.
    separator = next(iter(re.findall(r"[,;|]|\t(?![\t ]*[,;])", line.strip(" |"))), ",")
    row = next(csv.reader([line.strip(" |")], delimiter=separator, skipinitialspace=True))
    field, kind, *help_text = [cell.strip() for cell in row if cell.strip()] + ["", ""]
    if not FIELD.fullmatch(field):
        # A line that begins with a field's name is a mistyped row, and never a title.
        if is_first and kind.lower() not in KINDS and not FIELD.match(field):
            return None
        raise ValueError(f"{field[:80]!r} is not the name of a DCGM field")
    if kind.lower() not in KINDS:
        raise ValueError(f"the type of {field} is {kind[:40]!r}, not one of {', '.join(KINDS)}")
    return Counter(field, kind.lower(), ", ".join(filter(None, help_text)))
