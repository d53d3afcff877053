"""Finds no-break spaces and their like where YAML needs an ordinary space.

Text copied from a web page has them. YAML takes them for letters, so such a file may parse and
mean something else. Inside a value, a quoted string or a comment they are left alone.
"""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

SPACE = "[\u00a0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
# At either end of unquoted text, after the dash of a list, or before a comment.
AT_EDGE = re.compile(f"^[-?]?({SPACE})|({SPACE})(?:$|#)")
AFTER_COLON = re.compile(f":({SPACE})")
# A line of unquoted text is joined to the one before it by a space or a newline.
AS_INDENTATION = re.compile(rf"[ \n]({SPACE})")
BESIDE_SYNTAX = re.compile(f"(?:^|[-:,|>'\"{{}}\\[\\]])[ \t]*({SPACE})")


def in_scalar(event: Any, follows_key: bool, lines: list[str]) -> str | None:
    """`LINE: cause` if a scalar has such a space in the place of indentation or a separator.

    `follows_key` says that it is a value on its key's line, where a colon is only text.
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
    line = next((at for at in range(first, last) if space in lines[at]), last)
    return _describe(line + 1, space)


def in_lines(lines: Iterable[tuple[int, str]]) -> str | None:
    """`LINE: cause` for the first such space in numbered lines that could not be parsed."""
    for number, line in lines:
        if found := BESIDE_SYNTAX.search(line.partition("#")[0]):
            return _describe(number, found[1])
    return None


def _describe(line: int, space: str) -> str:
    name = f"{unicodedata.name(space).lower()} (U+{ord(space):04X})"
    return f"{line}: a {name}, which YAML takes for a letter; replace it with an ordinary space"
