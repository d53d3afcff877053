"""Reads dcgm-exporter's counters file, as plain CSV, saved by a spreadsheet, or in a ConfigMap."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from gpunode.config.compat import configmap
from gpunode.config.metrics import DcgmCounter
from gpunode.config.schema_reader import SchemaReader
from gpunode.config.yaml_nodes import make_mapping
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
# These lines are skipped. A spreadsheet may quote a whole comment row, and text that was copied
# from a web page may have a Markdown fence or a table's rule.
COMMENT = re.compile(r"""[\s"']*(#|```|sep=.$|[\s,;|"-]*$)""")
CONFIG_MAP = re.compile(r"""(?:^|[\r\n{,])[ \t]*["']?kind["']?:\s*["']?ConfigMap\b""")
MAX_COUNTERS = 500


def read_counters(path: Path) -> tuple[DcgmCounter, ...]:
    """Returns the counters that a file lists, in order and without duplicates."""
    counters: dict[str, DcgmCounter] = {}
    for number, line in _lines(path):
        if COMMENT.match(line):
            continue
        try:
            counter = _parse(line, is_first=not counters)
            if counter and counters.setdefault(counter.field, counter).kind != counter.kind:
                raise ValueError(f"{counter.field} is listed twice, with different types")
        except (ValueError, csv.Error) as error:
            raise FileError(printable(f"{path}:{number}: {error}")) from None
        if len(counters) > MAX_COUNTERS:
            raise FileError(f"{path}: the file has more than the limit of {MAX_COUNTERS} fields")
    if not counters:
        example = "DCGM_FI_DEV_GPU_TEMP, gauge, GPU temperature"
        raise FileError(f"{path}: the file names no field; add a line such as `{example}`")
    return tuple(counters.values())


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each line of the CSV with its line number in the file."""
    data = read_bytes(path)
    text, skipped_lines = decode(data, path), 0
    if CONFIG_MAP.search(text):
        body = configmap.only_file(
            parse_yaml(data, path) or make_mapping({}), SchemaReader(path, {})
        )
        text, skipped_lines = body.value.removeprefix("\ufeff"), lines_before_text(body)
    return enumerate(LINE_END.split(text), skipped_lines + 1)


def _parse(line: str, is_first: bool) -> DcgmCounter | None:
    """Returns the counter on a line, or None for a title or header above the first field."""
    # No field name contains a separator, so the first separator in the line is the one in use.
    separator = next(iter(re.findall(r"[,;|]|\t(?![\t ]*[,;])", line.strip(" |"))), ",")
    row = next(csv.reader([line.strip(" |")], delimiter=separator, skipinitialspace=True))
    field, kind, *help_text = [cell.strip() for cell in row if cell.strip()] + ["", ""]
    if not FIELD.fullmatch(field):
        # A line that begins with a field name is a mistyped row, not a title.
        if is_first and kind.lower() not in KINDS and not FIELD.match(field):
            return None
        raise ValueError(f"{field[:80]!r} is not the name of a DCGM field")
    if kind.lower() not in KINDS:
        raise ValueError(f"the type of {field} is {kind[:40]!r}, not one of {', '.join(KINDS)}")
    return DcgmCounter(field, kind.lower(), ", ".join(filter(None, help_text)))
