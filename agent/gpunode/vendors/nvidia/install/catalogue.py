"""Picks exact versions from what is installed and what is offered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpunode.host.apt.packages import matches, upstream
from gpunode.util.errors import GpunodeError
from gpunode.util.text import listed
from gpunode.vendors.nvidia.install import names
from gpunode.vendors.nvidia.install.names import Need, Part


class NotOfferedError(GpunodeError):
    pass


@dataclass(frozen=True)
class Selection:
    """`release` is the leading package's whole version, with its packaging revision."""

    release: str
    # None leaves the choice of version to apt.
    packages: dict[str, str | None]

    @property
    def version(self) -> str:
        return upstream(self.release)


@dataclass(frozen=True)
class Catalogue:
    installed: Mapping[str, str]
    # Newest first.
    offered: Mapping[str, Sequence[str]]

    def versions(self, name: str) -> list[str]:
        """In order of preference: what is installed stays."""
        installed = [self.installed[name]] if name in self.installed else []
        return list(dict.fromkeys([*installed, *self.offered.get(name, ())]))

    def beside(self, name: str, release: str) -> str | None:
        """The version of a package that goes with a release of another."""
        alike = [each for each in self.versions(name) if upstream(each) == upstream(release)]
        return release if release in alike else next(iter(alike), None)

    def select(self, parts: Sequence[Part], wanted: str) -> Selection:
        """The installed match for `wanted`, or else the newest of which there is every part."""
        leader = next((part for part in parts if part.need is Need.SAME_VERSION), parts[0])
        name = leader.names[0]
        releases = [each for each in self.versions(name) if matches(each, wanted)]
        present = {
            upstream(version)
            for other, version in self.installed.items()
            if (other == name or names.is_core(other)) and matches(version, wanted)
        }
        releases = [each for each in releases if upstream(each) in present] or releases
        failures = []
        for release in releases:
            try:
                return Selection(
                    release, dict(filter(None, (self._pick(p, release) for p in parts)))
                )
            except NotOfferedError as failure:
                failures.append(failure)
        raise failures[0] if failures else self._not_offered(leader, wanted)

    def _pick(self, part: Part, release: str) -> tuple[str, str | None] | None:
        for name in part.names:
            if version := self.beside(name, release):
                return name, version
        if part.need is Need.WHERE_OFFERED:
            return None
        name = part.names[0]
        if part.need is Need.SAME_VERSION or not self.versions(name):
            raise self._not_offered(part, upstream(release))
        if not names.is_driver(name):
            # Not simply the newest, which may be a backport.
            return name, self.installed.get(name)
        branch = upstream(release).partition(".")[0]
        return name, min(self.versions(name), key=lambda each: not matches(each, branch))

    def _not_offered(self, part: Part, wanted: str) -> NotOfferedError:
        name = " or ".join(part.names)
        if others := [version for each in part.names for version in self.offered.get(each, ())]:
            return NotOfferedError(f"{name} is not offered at {wanted}, only at {listed(others)}")
        return NotOfferedError(
            f"no repository offers {name}: add one with --repository, or see --source and --package"
        )
