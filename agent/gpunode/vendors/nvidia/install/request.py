"""The driver installation that the user asks for."""

from dataclasses import dataclass
from enum import Enum

from gpunode.host.apt.packages import upstream_version
from gpunode.host.apt.sources import Repository
from gpunode.vendors.nvidia.generations import Flavour


class PackageSource(str, Enum):
    """Whose package names to use. apt still decides which repository the packages come from."""

    DISTRIBUTION = "distribution"
    NVIDIA = "nvidia"


@dataclass(frozen=True)
class InstallRequest:
    """The options of `gpunode driver install` that concern NVIDIA's driver."""

    # An exact version, or its first numbers, such as the branch 550.
    version: str
    source: PackageSource = PackageSource.DISTRIBUTION
    # For these two, None leaves the choice to the host's hardware.
    flavour: Flavour | None = None
    fabric_manager: bool | None = None
    # None leaves the container toolkit as it is.
    toolkit_version: str | None = None
    # If given, these replace the default package names of `source`.
    packages: tuple[str, ...] = ()
    repositories: tuple[Repository, ...] = ()
    # The OpenPGP keys that sign `repositories`.
    keys: tuple[bytes, ...] = ()
    # Whether to replace the driver even while the GPUs are in use.
    force: bool = False

    @property
    def branch(self) -> int:
        return int(upstream_version(self.version).partition(".")[0])
