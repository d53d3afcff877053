"""Helpers for the commands that print tables."""

from typing import Any

from rich.console import Console
from rich.text import Text

from gpunode.util.text import printable

UNKNOWN = "-"


def open_console(width: int | None = 10_000) -> Console:
    """Returns a console that by default never truncates a value, so a narrow terminal wraps."""
    # Emoji codes are off, since the `:ab:` in a PCI address would be read as one.
    return Console(width=width, highlight=False, markup=False, emoji=False)


def plain(text: str) -> Text:
    """Returns text from the host in a form that is read neither as markup nor as escape codes."""
    return Text(printable(text))


def number(value: float | None, unit: str = "") -> str:
    return UNKNOWN if value is None else f"{value:.0f}{unit}"


def mebibytes(size: int | None) -> str:
    return UNKNOWN if size is None else str(size >> 20)


def gpu_names(gpus: list[dict[str, Any]]) -> list[str]:
    """Returns each GPU's name in the form that commands accept, such as `0` or `amd0`.

    Each vendor numbers its GPUs from 0, and an index alone means a GPU of the first vendor.
    """
    first = gpus[0]["vendor"] if gpus else None
    return [f"{'' if gpu['vendor'] == first else gpu['vendor']}{gpu['index']}" for gpu in gpus]
