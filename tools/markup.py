"""Small pieces of Markdown that the generated tables share."""

from collections.abc import Iterable, Sequence

Row = Sequence[str]


def table(headings: Row, rows: Iterable[Row]) -> str:
    def line(cells: Row) -> str:
        # A bar would end its cell, even inside a code span.
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


def code_list(names: Iterable[object], separator: str = ", ") -> str:
    """Returns the names as a list of code spans."""
    return separator.join(f"`{name}`" for name in names)


def paragraphs(blocks: Iterable[str]) -> str:
    return "\n\n".join(blocks)
