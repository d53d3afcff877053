"""Which operating system the host runs."""

import re
from dataclasses import dataclass

from gpunode.util.root import Root


@dataclass(frozen=True)
class System:
    """As os-release has it. What it leaves out is empty: Debian's testing has no version."""

    id: str
    version: str
    codename: str

    @property
    def name(self) -> str:
        return f"{self.id.capitalize() or 'Linux'} {self.version or self.codename}".strip()


def read_system(root: Root) -> System:
    text = root.read("/etc/os-release") or root.read("/usr/lib/os-release") or ""
    fields = dict(re.findall(r"""^(\w+)=["']?(.*?)["']?\s*$""", text, re.M))
    return System(
        id=fields.get("ID", ""),
        version=fields.get("VERSION_ID", ""),
        codename=fields.get("VERSION_CODENAME", ""),
    )
