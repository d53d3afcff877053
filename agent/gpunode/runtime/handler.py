from dataclasses import dataclass


@dataclass(frozen=True)
class Handler:
    """A vendor's wrapper around runc, and the name by which a RuntimeClass asks for it."""

    name: str
    program: str
