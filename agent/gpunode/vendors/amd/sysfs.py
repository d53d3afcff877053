"""Reads small sysfs files. A file that is absent, unreadable or malformed reads as empty."""

import re
from dataclasses import dataclass

from gpunode.util.root import Root


@dataclass(frozen=True)
class Directory:
    """A directory in sysfs."""

    root: Root
    path: str

    def __truediv__(self, name: str) -> "Directory":
        return Directory(self.root, f"{self.path}/{name}")

    def names(self) -> list[str]:
        return self.root.names(self.path) or []

    def numbered(self) -> list[int]:
        """Returns the entries whose names are numbers, in order."""
        return sorted(int(name) for name in self.names() if re.fullmatch(r"[0-9]{1,9}", name))

    def text(self, name: str) -> str:
        return (self.root.read(f"{self.path}/{name}") or "").partition("\0")[0].strip()

    def number(self, name: str) -> int | None:
        text = self.text(name)
        if re.fullmatch(r"0x[0-9a-fA-F]{1,16}", text):
            return int(text, 16)
        return int(text) if re.fullmatch(r"-?[0-9]{1,20}", text) else None

    def properties(self, name: str = "properties") -> dict[str, int]:
        """Parses a file that has a name and a number on each line."""
        pairs = re.findall(r"^(\w+):? ([0-9]{1,20})$", self.text(name), re.M)
        return {key: int(value) for key, value in pairs}

    def data(self, name: str) -> bytes:
        try:
            return self.root.path(f"{self.path}/{name}").read_bytes()
        except OSError:
            return b""
