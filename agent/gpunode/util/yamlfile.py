"""Reads a YAML file with libyaml, within limits, keeping line numbers for errors."""

import codecs
import itertools
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import yaml

from gpunode.util import yamlspaces
from gpunode.util.errors import GpunodeError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
BAD_ESCAPE = (
    r"an escape that is no whole character, as in JSON's \ud83d\ude80 for an emoji; "
    r"write the character itself, or one escape such as \U0001F680"
)
MISPLACED = {
    "\t": "a tab, where YAML takes only spaces",
    "`": "a backquote, as of a Markdown fence; remove it",
}

NULL_TAG = "tag:yaml.org,2002:null"
MERGE_TAG = "tag:yaml.org,2002:merge"
LINE_END = re.compile(r"\r\n|\r|\n")
UTF_16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


class FileError(GpunodeError):
    """A file cannot be read, or says something that we cannot use."""


def read_bytes(path: Path) -> bytes:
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
    return data


def decode(data: bytes, path: Path) -> str:
    """The text of a file, which is UTF-8 unless a byte order mark declares UTF-16, as in YAML."""
    try:
        text = data.decode("utf-16" if data.startswith(UTF_16_MARKS) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = _last_line(error.object[: error.start].decode(error.encoding))
        cause = f"not valid {error.encoding.upper()}; save the file as UTF-8"
        raise FileError(f"{path}:{line}: {cause}") from None
    if "\0" in text:
        line = _last_line(text[: text.index("\0")])
        cause = "holds a control character, U+0000, like UTF-32 or UTF-16 without a byte order mark"
        raise FileError(f"{path}:{line}: {cause}; save the file as UTF-8")
    return text


def parse_yaml(source: bytes | str, path: Path, skipped_lines: int = 0) -> yaml.Node | None:
    """The one document of a file, or None if it holds nothing but comments."""
    documents = [each for each in parse_documents(source, path, skipped_lines) if not is_null(each)]
    if len(documents) > 1:
        raise FileError(f"{path}:{line_of(documents[1])}: a second document; keep only one")
    return documents[0] if documents else None


def parse_documents(
    source: bytes | str, path: Path, skipped_lines: int = 0, *, check_spaces: bool = True
) -> Iterator[yaml.Node]:
    """Each document of a file's bytes, or of text that begins after that many of its lines.

    With `check_spaces`, a no-break space is an error where it stands in for an ordinary one.
    """
    if isinstance(source, str):
        source = ("\n" * skipped_lines + source.removeprefix("\ufeff")).encode()
    text = decode(source, path)
    lines = text.splitlines()
    try:
        loader = _Loader(source, path)
        loader.lines_to_check = lines if check_spaces else None
        while loader.check_node():
            yield cast(yaml.Node, loader.get_node())
    except yaml.MarkedYAMLError as error:
        raise FileError(_describe_syntax(path, lines, error)) from None
    except yaml.reader.ReaderError:
        raise FileError(_describe_characters(path, text)) from None


def is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.tag == NULL_TAG


def line_of(node: yaml.Node | yaml.Event) -> int:
    return node.start_mark.line + 1 if node.start_mark else 1


def lines_before_text(node: yaml.ScalarNode) -> int:
    """How many of the file's lines precede a scalar's text. A block's begins below its `|`."""
    return line_of(node) if node.style == "|" else line_of(node) - 1


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """Builds nodes from libyaml's events, counting what aliases expand to without expanding."""

    def __init__(self, source: bytes, path: Path) -> None:
        yaml.CSafeLoader.__init__(self, source)
        yaml.composer.Composer.__init__(self)
        self.lines_to_check: list[str] | None = None
        self._path = path
        self._values = 0
        self._anchor_sizes: dict[str | None, int] = {}
        self._open_anchors: list[str | None] = []

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event: Any = self.peek_event()
        place = f"{self._path}:{line_of(event)}"
        is_alias, values_before = isinstance(event, yaml.AliasEvent), self._values
        if is_alias and event.anchor in self._open_anchors:
            raise FileError(f"{place}: *{event.anchor} refers to itself")
        if isinstance(event, yaml.CollectionStartEvent) and len(self._open_anchors) >= MAX_DEPTH:
            raise FileError(f"{place}: {TOO_DEEP}")
        self._values += self._anchor_sizes.get(event.anchor, 1) if is_alias else 1
        if self._values > MAX_VALUES:
            raise FileError(
                f"{place}: more than the limit of {MAX_VALUES} values, counting aliases"
            )
        if is_alias:
            return super().compose_node(parent, index)

        if self.lines_to_check and isinstance(event, yaml.ScalarEvent):
            follows_key = isinstance(index, yaml.Node) and line_of(index) == line_of(event)
            if mistake := yamlspaces.in_scalar(event, follows_key, self.lines_to_check):
                raise FileError(f"{self._path}:{mistake}")
        # YAML and Go allow an anchor's name to be used again, and only PyYAML does not.
        self.anchors.pop(event.anchor, None)
        self._open_anchors.append(event.anchor)
        node = super().compose_node(parent, index)
        self._anchor_sizes[self._open_anchors.pop()] = self._values - values_before
        return node


def _last_line(text: str) -> int:
    return len(LINE_END.split(text))


def _describe_characters(path: Path, text: str) -> str:
    if found := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = _last_line(text[: found.start()])
        return f"{path}:{line}: holds a control character, U+{ord(found[0]):04X}; is it text?"
    return f"{path}:1: holds a character that YAML does not allow"


def _describe_syntax(path: Path, lines: list[str], error: yaml.MarkedYAMLError) -> str:
    """The line and the cause, but never the line's own text: in a kubeconfig it may be a key."""
    mark: Any = error.problem_mark
    # libyaml puts the end of the file on a line of its own.
    last = min(mark.line, len(lines) - 1)
    first = min(error.context_mark.line, last) if error.context_mark else last
    # Newer releases of libyaml have a higher limit of their own, and read ahead of us.
    if "nesting depth" in str(error.problem):
        return f"{path}:{last + 1}: {TOO_DEEP}"
    if "invalid Unicode character escape" in str(error.problem):
        return f"{path}:{last + 1}: {BAD_ESCAPE}"
    if cause := MISPLACED.get(lines[last][mark.column : mark.column + 1]):
        return f"{path}:{last + 1}: {cause}"
    for at in range(first, last + 1):
        if lines[at].lstrip().startswith("//"):
            return f"{path}:{at + 1}: a comment begins with `#`, and not with `//`"
    message = f"{path}:{last + 1}: not valid YAML: {error.problem}"
    if first != last:
        message += f", {error.context} that begins on line {first + 1}"
    if mistake := yamlspaces.in_lines(itertools.islice(enumerate(lines, 1), first, last + 1)):
        return f"{path}:{mistake}\n{message}"
    return message
