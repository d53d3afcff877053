"""What the operator asks for."""

from dataclasses import dataclass
from enum import Enum

from gpunode.host.apt.packages import upstream
from gpunode.host.apt.sources import Repository
from gpunode.vendors.nvidia.generations import Flavour


class PackageSource(str, Enum):
    """Whose package names to use. Where the packages come from is up to apt."""

    DISTRIBUTION = "distribution"
    NVIDIA = "nvidia"


@dataclass(frozen=True)
class InstallRequest:
    """None leaves a choice to the host's hardware, or leaves the toolkit alone."""

    version: str
    source: PackageSource = PackageSource.DISTRIBUTION
    flavour: Flavour | None = None
    fabric_manager: bool | None = None
    toolkit_version: str | None = None
    packages: tuple[str, ...] = ()
    repositories: tuple[Repository, ...] = ()
    keys: tuple[bytes, ...] = ()
    force: bool = False

    @property
    def branch(self) -> int:
        return int(upstream(self.version).partition(".")[0])
