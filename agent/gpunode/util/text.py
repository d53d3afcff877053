"""Formats text for messages, and orders version strings."""

import re
import time
from collections.abc import Iterable


def printable(text: str) -> str:
    """Replaces unprintable characters, so that text from a host cannot control a terminal."""
    return "".join(char if char.isprintable() else "?" for char in text)


def counted(number: int, noun: str) -> str:
    """Returns a number with its noun, such as `1 GPU` or `2 GPUs`."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[str], at_most: int = 8) -> str:
    """Joins names with commas. Those beyond `at_most` are only counted, as in `and 3 more`."""
    names = list(names)
    more = f" and {len(names) - at_most} more" if len(names) > at_most else ""
    return ", ".join(names[:at_most]) + more


def timestamp(seconds_since_1970: float) -> str:
    """Returns the time in RFC 3339 format, in UTC."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds_since_1970))


def version_key(version: str) -> tuple[int, ...]:
    """Orders versions by their numbers, so that 550.107 comes after 550.90."""
    return tuple(int(number) for number in re.findall(r"[0-9]{1,18}", version))
