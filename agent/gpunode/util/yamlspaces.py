"""Finds no-break spaces and similar characters where YAML needs an ordinary space.

Text that was copied from a web page often has them. YAML reads them as letters, so such a file may
parse and mean something else. They are allowed inside a value, a quoted string or a comment.
"""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

SPACE = "[\u00a0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
# This matches at either end of unquoted text, after the dash of a list, or before a comment.
AT_EDGE = re.compile(f"^[-?]?({SPACE})|({SPACE})(?:$|#)")
AFTER_COLON = re.compile(f":({SPACE})")
# YAML joins the lines of unquoted text with a space or a newline, so indentation follows one.
AS_INDENTATION = re.compile(rf"[ \n]({SPACE})")
BESIDE_SYNTAX = re.compile(f"(?:^|[-:,|>'\"{{}}\\[\\]])[ \t]*({SPACE})")


def check_scalar(event: Any, follows_key: bool, lines: list[str]) -> str | None:
    """Returns `LINE: cause` if a scalar has such a space as indentation or as a separator.

    `follows_key` says that the scalar is a value on its key's line, where a colon is only text.
    """
    if event.style:
        return None
    first, last = event.start_mark.line, event.end_mark.line
    found = AT_EDGE.search(event.value)
    if not found and not follows_key:
        found = AFTER_COLON.search(event.value)
    if not found and first != last:
        found = AS_INDENTATION.search(event.value)
    if not found:
        return None
    space = found[1] or found[2]
    line = next((index for index in range(first, last) if space in lines[index]), last)
    return _describe(line + 1, space)


def check_lines(lines: Iterable[tuple[int, str]]) -> str | None:
    """Returns `LINE: cause` for the first such space in numbered lines that failed to parse."""
    for number, line in lines:
        if found := BESIDE_SYNTAX.search(line.partition("#")[0]):
            return _describe(number, found[1])
    return None


def _describe(line: int, space: str) -> str:
    name = f"{unicodedata.name(space).lower()} (U+{ord(space):04X})"
    return f"{line}: YAML reads a {name} as a letter; replace it with an ordinary space"
