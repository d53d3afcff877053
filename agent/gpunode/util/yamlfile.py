"""Reads YAML files with libyaml, limits their size, and keeps line numbers for errors.

The text is never corrected and its encoding is never guessed, since that could change a value.
"""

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
TOO_DEEP = f"the values are nested deeper than the limit of {MAX_DEPTH} levels"
SECOND_DOCUMENT = "a second YAML document starts here; keep only one"
BAD_ESCAPE = (
    r"an escape is only half of a character, as in JSON's \ud83d\ude80 for an emoji; "
    r"write the character itself, or one escape such as \U0001F680"
)
MISPLACED = {
    "\t": "a tab is not allowed here; replace it with spaces",
    "`": "a backquote is not allowed here; if it is part of a Markdown fence, remove the fence",
}

NULL_TAG = "tag:yaml.org,2002:null"
MERGE_TAG = "tag:yaml.org,2002:merge"
LINE_END = re.compile(r"\r\n|\r|\n")
UTF_16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


class FileError(GpunodeError):
    """A file cannot be read, or its contents are invalid. The message names the file."""


def read_bytes(path: Path) -> bytes:
    """Returns the contents of a file or pipe, or raises FileError if it is too large."""
    try:
        # The file is opened without blocking, because opening a FIFO with no writer never returns.
        with open(
            path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
        ) as file:
            os.set_blocking(file.fileno(), stat.S_ISFIFO(os.fstat(file.fileno()).st_mode))
            data = file.read(MAX_BYTES + 1) or b""
    except OSError as error:
        raise FileError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise FileError(f"{path}: the file is larger than the limit of {MAX_BYTES // 1024} KiB")
    return data


def decode(data: bytes, path: Path) -> str:
    """Returns a file's text. As in YAML, it is UTF-8 unless a byte order mark declares UTF-16."""
    try:
        text = data.decode("utf-16" if data.startswith(UTF_16_MARKS) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = _count_lines(error.object[: error.start].decode(error.encoding))
        cause = f"this line is not valid {error.encoding.upper()}; save the file as UTF-8"
        raise FileError(f"{path}:{line}: {cause}") from None
    if "\0" in text:
        line = _count_lines(text[: text.index("\0")])
        raise FileError(
            f"{path}:{line}: this line has the control character U+0000, so the file may be UTF-32 "
            "or UTF-16 without a byte order mark; save the file as UTF-8"
        )
    return text


def parse_yaml(source: bytes | str, path: Path, skipped_lines: int = 0) -> yaml.Node | None:
    """Returns the only document of a file, or None if the file is empty apart from comments."""
    documents = [
        document
        for document in parse_documents(source, path, skipped_lines)
        if not is_null(document)
    ]
    if len(documents) > 1:
        raise FileError(f"{path}:{line_of(documents[1])}: {SECOND_DOCUMENT}")
    return documents[0] if documents else None


def parse_documents(
    source: bytes | str, path: Path, skipped_lines: int = 0, *, check_spaces: bool = True
) -> Iterator[yaml.Node]:
    """Yields each document in a file's bytes, or in text taken from within a file.

    `skipped_lines` is the number of the file's lines before that text. With `check_spaces`, a
    no-break space is an error where YAML needs an ordinary space.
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
    """Returns how many lines precede a scalar's text. A block's text begins below its `|`."""
    return line_of(node) if node.style == "|" else line_of(node) - 1


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """Builds nodes from libyaml's events, and enforces the limits on depth and size.

    It counts the values that an alias stands for without expanding the alias.
    """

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
        location = f"{self._path}:{line_of(event)}"
        is_alias, values_before = isinstance(event, yaml.AliasEvent), self._values
        if is_alias and event.anchor in self._open_anchors:
            raise FileError(f"{location}: *{event.anchor} refers to itself")
        if isinstance(event, yaml.CollectionStartEvent) and len(self._open_anchors) >= MAX_DEPTH:
            raise FileError(f"{location}: {TOO_DEEP}")
        self._values += self._anchor_sizes.get(event.anchor, 1) if is_alias else 1
        if self._values > MAX_VALUES:
            raise FileError(
                f"{location}: the file has more than the limit of {MAX_VALUES} values, "
                "counting what its aliases expand to"
            )
        if is_alias:
            return super().compose_node(parent, index)

        if self.lines_to_check and isinstance(event, yaml.ScalarEvent):
            follows_key = isinstance(index, yaml.Node) and line_of(index) == line_of(event)
            if message_with_line := yamlspaces.check_scalar(
                event, follows_key, self.lines_to_check
            ):
                raise FileError(f"{self._path}:{message_with_line}")
        # YAML and Go allow an anchor's name to be reused, but PyYAML would reject it.
        self.anchors.pop(event.anchor, None)
        self._open_anchors.append(event.anchor)
        node = super().compose_node(parent, index)
        self._anchor_sizes[self._open_anchors.pop()] = self._values - values_before
        return node


def _count_lines(text: str) -> int:
    return len(LINE_END.split(text))


def _describe_characters(path: Path, text: str) -> str:
    if found := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = _count_lines(text[: found.start()])
        cause = f"this line has the control character U+{ord(found[0]):04X}"
        return f"{path}:{line}: {cause}; remove it, or check that this is a text file"
    return f"{path}:1: the file has a character that YAML does not allow"


def _describe_syntax(path: Path, lines: list[str], error: yaml.MarkedYAMLError) -> str:
    """Returns the message for a syntax error, with its line number and cause.

    The message never quotes the line, because in a kubeconfig the line may hold a private key.
    """
    mark: Any = error.problem_mark
    # libyaml puts the end of the file on a line of its own.
    last = min(mark.line, len(lines) - 1)
    first = min(error.context_mark.line, last) if error.context_mark else last
    # Newer releases of libyaml have a depth limit too. It is higher than MAX_DEPTH, but libyaml
    # reads ahead, so it can reach its limit first.
    if "nesting depth" in str(error.problem):
        return f"{path}:{last + 1}: {TOO_DEEP}"
    if "invalid Unicode character escape" in str(error.problem):
        return f"{path}:{last + 1}: {BAD_ESCAPE}"
    if cause := MISPLACED.get(lines[last][mark.column : mark.column + 1]):
        return f"{path}:{last + 1}: {cause}"
    for index in range(first, last + 1):
        if lines[index].lstrip().startswith("//"):
            return f"{path}:{index + 1}: a comment must begin with `#`, not with `//`"
    message = f"{path}:{last + 1}: this is not valid YAML: {error.problem}"
    if first != last:
        message += f", {error.context} that begins on line {first + 1}"
    if message_with_line := yamlspaces.check_lines(
        itertools.islice(enumerate(lines, 1), first, last + 1)
    ):
        return f"{path}:{message_with_line}\n{message}"
    return message
