"""Identifies the host's Linux distribution from os-release."""

import re
from dataclasses import dataclass

from gpunode.util.root import Root


@dataclass(frozen=True)
class OsRelease:
    """The fields of os-release. A missing one is empty, as the version is on Debian testing."""

    id: str
    version: str
    codename: str

    @property
    def name(self) -> str:
        return f"{self.id.capitalize() or 'Linux'} {self.version or self.codename}".strip()


def read_os_release(root: Root) -> OsRelease:
    text = root.read("/etc/os-release") or root.read("/usr/lib/os-release") or ""
    fields = dict(re.findall(r"""^(\w+)=["']?(.*?)["']?\s*$""", text, re.M))
    return OsRelease(
        id=fields.get("ID", ""),
        version=fields.get("VERSION_ID", ""),
        codename=fields.get("VERSION_CODENAME", ""),
    )
