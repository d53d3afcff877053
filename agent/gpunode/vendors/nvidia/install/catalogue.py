"""Chooses exact package versions from those that are installed and those that are available."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpunode.host.apt.packages import upstream_version, version_matches
from gpunode.util.errors import GpunodeError
from gpunode.util.text import listed
from gpunode.vendors.nvidia.install import names
from gpunode.vendors.nvidia.install.names import VersionRule, WantedPackage


class NotAvailableError(GpunodeError):
    """No apt repository has a required package at a suitable version."""


@dataclass(frozen=True)
class Selection:
    """The names and versions that were chosen for a set of packages."""

    # The full version, with its Debian revision, of the package that the others must match.
    package_version: str
    # The version of each package. None leaves the choice of version to apt.
    packages: dict[str, str | None]

    @property
    def version(self) -> str:
        """The upstream version, such as 550.163.01."""
        return upstream_version(self.package_version)


@dataclass(frozen=True)
class Catalogue:
    """The installed version and the available versions of packages, by name."""

    installed: Mapping[str, str]
    # The versions in the repositories, newest first.
    available: Mapping[str, Sequence[str]]

    def versions(self, name: str) -> list[str]:
        """Returns a package's versions in order of preference, with the installed one first."""
        installed = [self.installed[name]] if name in self.installed else []
        return list(dict.fromkeys([*installed, *self.available.get(name, ())]))

    def matching_version(self, name: str, package_version: str) -> str | None:
        """Returns the version of a package that matches another package's version, if any.

        The upstream versions must be equal. An equal Debian revision is preferred.
        """
        upstream = upstream_version(package_version)
        found = [
            version for version in self.versions(name) if upstream_version(version) == upstream
        ]
        return package_version if package_version in found else next(iter(found), None)

    def select(self, packages: Sequence[WantedPackage], wanted: str) -> Selection:
        """Returns the packages at one version that matches `wanted`, or raises NotAvailableError.

        A matching version that is installed is kept. Otherwise the newest version is chosen for
        which all of the packages are available.
        """
        same_version = (package for package in packages if package.rule is VersionRule.SAME)
        leader = next(same_version, packages[0])
        matching = [v for v in self.versions(leader.names[0]) if version_matches(v, wanted)]
        installed = {
            upstream_version(version)
            for name, version in self.installed.items()
            if (name == leader.names[0] or names.is_core(name)) and version_matches(version, wanted)
        }
        failures = []
        for version in [v for v in matching if upstream_version(v) in installed] or matching:
            try:
                chosen = [self._choose(package, version) for package in packages]
                return Selection(version, dict(filter(None, chosen)))
            except NotAvailableError as failure:
                failures.append(failure)
        raise failures[0] if failures else self._not_available(leader, wanted)

    def _choose(self, package: WantedPackage, leader_version: str) -> tuple[str, str | None] | None:
        """Returns the name and version to install, or None to leave an optional package out."""
        for name in package.names:
            if version := self.matching_version(name, leader_version):
                return name, version
        if package.rule is VersionRule.SAME_IF_AVAILABLE:
            return None
        name, upstream = package.names[0], upstream_version(leader_version)
        if package.rule is VersionRule.SAME or not self.versions(name):
            raise self._not_available(package, upstream)
        if not names.is_driver(name):
            # apt chooses if the package is not installed, since the newest may be a backport.
            return name, self.installed.get(name)
        # A tool from the driver's own branch is preferred.
        branch = upstream.partition(".")[0]
        return name, min(self.versions(name), key=lambda v: not version_matches(v, branch))

    def _not_available(self, package: WantedPackage, wanted: str) -> NotAvailableError:
        title = " or ".join(package.names)
        if versions := [v for name in package.names for v in self.available.get(name, ())]:
            return NotAvailableError(
                f"{title} is not available at version {wanted}, only at {listed(versions)}"
            )
        return NotAvailableError(
            f"no apt repository has {title}. Add one with --repository, or choose other package "
            "names with --source or --package."
        )
