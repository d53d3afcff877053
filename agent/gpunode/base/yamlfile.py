"""Reads a YAML file as people save it, within limits, keeping line numbers for errors."""

import codecs
import os
import stat
from pathlib import Path

import yaml

from gpunode.base.errors import GpunodeError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000

NULL_TAG = "tag:yaml.org,2002:null"
MERGE_TAG = "tag:yaml.org,2002:merge"


class FileError(GpunodeError):
    """A file cannot be read, or says something that we cannot use."""


def read_yaml(path: Path) -> yaml.Node | None:
    """The file's one document, or None if it holds nothing but comments."""
    return parse_yaml(read_text(path), path)


def parse_yaml(text: str, path: Path, skipped_lines: int = 0) -> yaml.Node | None:
    """`text` is a part of the file, which begins after that many of its lines."""
    text = "\n" * skipped_lines + _without_harmless_tabs(text)
    try:
        _check_limits(path, text)
        documents = [each for each in yaml.compose_all(text, yaml.SafeLoader) if not is_null(each)]
    except yaml.MarkedYAMLError as error:
        raise FileError(_describe_syntax(path, text, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise FileError(f"{path}:{line}: holds a control character; is it a text file?") from None
    except (ValueError, OverflowError) as error:
        raise FileError(f"{path}: not valid YAML: {error}") from None
    if len(documents) > 1:
        raise FileError(f"{path}:{line_of(documents[1])}: a second document; keep only one")
    return documents[0] if documents else None


def is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.tag == NULL_TAG


def line_of(node: yaml.Node | yaml.Event) -> int:
    return node.start_mark.line + 1 if node.start_mark else 1


def read_text(path: Path) -> str:
    try:
        # Opened without blocking, since a FIFO that nobody writes to would hang us for ever.
        with open(
            path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
        ) as file:
            os.set_blocking(file.fileno(), stat.S_ISFIFO(os.fstat(file.fileno()).st_mode))
            data = file.read(MAX_BYTES + 1) or b""
    except OSError as error:
        raise FileError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise FileError(f"{path}: larger than the limit of {MAX_BYTES // 1024} KiB")

    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        # Saved in a legacy code page, which in practice only touches comments.
        text = data.decode("cp1252", errors="replace")
    # Text pasted from a web page is often indented with no-break spaces.
    return text.replace("\N{NO-BREAK SPACE}", " ")


def _without_harmless_tabs(text: str) -> str:
    """PyYAML refuses nearly every tab, though only those that indent YAML are ambiguous."""
    is_json = text.lstrip().startswith("{")
    lines = []
    for line in text.splitlines(keepends=True):
        content = line.lstrip(" \t")
        indent = line[: len(line) - len(content)]
        if is_json or content.isspace() or content[:1] in ("", "#"):
            indent = " " * len(indent)
        lines.append(indent + content.replace("\t", " "))
    return "".join(lines)


def _check_limits(path: Path, text: str) -> None:
    """Measure the document as it will be once aliases are expanded, without expanding them."""
    values = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        place = f"{path}:{line_of(event)}"
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before = open_collections.pop()
            anchor_sizes[anchor] = values - values_before
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in open_collections):
                raise FileError(f"{place}: *{event.anchor} refers to itself")
            values += anchor_sizes.get(event.anchor, 1)
        else:
            values += 1
        if len(open_collections) > MAX_DEPTH:
            raise FileError(f"{place}: nested deeper than the limit of {MAX_DEPTH} levels")
        if values > MAX_VALUES:
            raise FileError(
                f"{place}: more than the limit of {MAX_VALUES} values, counting aliases"
            )


def _describe_syntax(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    # Never the line's own text: in a kubeconfig it may be a key.
    mark = error.problem_mark or error.context_mark
    place = f"{path}:{mark.line + 1}" if mark else str(path)
    if mark and text[mark.index : mark.index + 1] == "\t":
        return f"{place}: a tab, where YAML takes only spaces"
    return f"{place}: not valid YAML: {error.problem}"
