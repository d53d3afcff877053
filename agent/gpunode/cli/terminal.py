"""What the tables share."""

from typing import Any

from rich.console import Console
from rich.text import Text

from gpunode.util.text import printable

UNKNOWN = "-"


def open_console(width: int | None = 10_000) -> Console:
    """By default wide enough never to cut a value short: a narrow terminal wraps instead."""
    # Emoji codes are off, or the `:ab:` in a PCI address would be one.
    return Console(width=width, highlight=False, markup=False, emoji=False)


def plain(text: str) -> Text:
    """Text from the host is never markup, and never a terminal's escape sequence."""
    return Text(printable(text))


def number(value: float | None, unit: str = "") -> str:
    return UNKNOWN if value is None else f"{value:.0f}{unit}"


def mebibytes(size: int | None) -> str:
    return UNKNOWN if size is None else str(size >> 20)


def gpu_names(gpus: list[dict[str, Any]]) -> list[str]:
    """As the commands take them. Each vendor counts from 0, and a bare index is the first's."""
    first = gpus[0]["vendor"] if gpus else None
    return [f"{'' if gpu['vendor'] == first else gpu['vendor']}{gpu['index']}" for gpu in gpus]
