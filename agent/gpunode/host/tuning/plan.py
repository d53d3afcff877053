from collections.abc import Callable
from dataclasses import dataclass, field

HEADER = "# Written by `gpunode kernel configure`, which overwrites edits.\n"


@dataclass
class Plan:
    """The files that should be there, and what must then be done to the running host."""

    files: dict[str, str] = field(default_factory=dict)
    steps: dict[str, Callable[[], None]] = field(default_factory=dict)
    # Steps that need systemd to have reloaded its unit files.
    read_backs: dict[str, Callable[[], None]] = field(default_factory=dict)
    # A step may add to these as it runs.
    warnings: list[str] = field(default_factory=list)
