"""Carries the driver packages beyond the requested set, such as NVENC's, over to a new driver.

Where names hold the branch, apt sees no upgrade from libnvidia-encode-535-server to
libnvidia-encode-570-server. It would remove the old package, or leave it beside a driver that it
does not work with.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from gpunode.host.apt.transaction import AptRequest, AptStep, outcome
from gpunode.host.apt.workspace import AptError, Workspace
from gpunode.vendors.nvidia.generations import Flavour
from gpunode.vendors.nvidia.install import names


@dataclass(frozen=True)
class Resolution:
    """An order, and the steps that apt would take for it."""

    order: AptRequest
    steps: tuple[AptStep, ...]


class Replacer:
    """Extends a transaction with replacements for the packages that it would leave unusable."""

    def __init__(self, apt: Workspace, base: Resolution, version: str) -> None:
        self._apt = apt
        self._base = base
        self._version = version
        self._installed = apt.installed.versions
        self._after = outcome(self._installed, base.steps)

    def resolve(self, ignored_families: Collection[str]) -> tuple[Resolution, tuple[str, ...]]:
        """Returns the extended transaction, and the packages that it still does not replace."""
        # A run that leaves the driver alone must not start changing packages under running jobs.
        if not any(names.is_core(step.name) for step in self._base.steps):
            return self._base, ()
        stranded = [
            name
            for name in self._stranded(self._after)
            if names.family(name) not in ignored_families
        ]
        resolution = self._add({name: self._candidates(name) for name in stranded})
        remaining = self._stranded(outcome(self._installed, resolution.steps))
        return resolution, tuple(name for name in remaining if name in stranded)

    def _stranded(self, after: Mapping[str, str]) -> list[str]:
        """Returns the installed packages whose family would be absent at the driver's version."""
        working = {
            names.family(name)
            for name, version in after.items()
            if names.driver_version(name, version) == self._version
        }
        return [
            name
            for name, version in sorted(self._installed.items())
            if names.driver_version(name, version)
            and not names.is_internal(name)
            and names.family(name) not in working
            # A tool such as nvidia-settings works with any driver, as long as it stays.
            and (names.is_versioned(name) or name not in after)
        ]

    def _candidates(self, name: str) -> list[tuple[str, str]]:
        """Returns the names and versions that could replace a package, the best match first."""
        native, colon, architecture = name.partition(":")
        order, branch = self._base.order, int(self._version.partition(".")[0])
        is_server = any(map(names.is_server, order.install))
        is_open = Flavour.OPEN in map(names.module_flavour, self._after)
        offered = [
            other
            for other in sorted(order.prefer.keys() - order.remove)
            # A name with another branch is a transitional package, which has no files.
            if names.family(other) in (names.family(name), names.family(native))
            and names.named_branch(other) in (None, branch)
        ]
        offered.sort(
            key=lambda other: (
                names.is_server(other) != is_server,
                names.is_open(other) != is_open,
                other != native,
            )
        )
        suffix = colon + architecture
        return [(other.removesuffix(suffix) + suffix, order.prefer[other]) for other in offered]

    def _add(self, candidates: Mapping[str, list[tuple[str, str]]]) -> Resolution:
        """Returns the transaction with as many replacements as apt can install."""
        best = {name: choices[0] for name, choices in candidates.items() if choices}
        if not best:
            return self._base
        if together := self._try(self._base, best):
            return together
        # One package that cannot be installed must not cost the others.
        resolution = self._base
        for name, choices in candidates.items():
            resolution = next(self._alternatives(resolution, name, choices), resolution)
        return resolution

    def _alternatives(
        self, so_far: Resolution, name: str, choices: list[tuple[str, str]]
    ) -> Iterator[Resolution]:
        for choice in choices:
            if resolution := self._try(so_far, {name: choice}):
                yield resolution

    def _try(self, so_far: Resolution, chosen: Mapping[str, tuple[str, str]]) -> Resolution | None:
        """Returns the transaction with these replacements, or None if they do not fit into it."""
        install = {**dict(chosen.values()), **so_far.order.install}
        remove = so_far.order.remove | (chosen.keys() - install.keys())
        order = replace(so_far.order, install=install, remove=remove)
        try:
            steps = self._apt.simulate(order)
        except AptError:
            return None
        after = outcome(self._installed, steps)
        # A metapackage could bring another kernel module, or the libraries of another driver.
        is_same_driver = self._core(after) == self._core(self._after)
        removes_more = any(
            not names.comes_with_driver(name, self._after[name])
            for name in self._installed.keys() & self._after.keys() - after.keys()
        )
        return Resolution(order, steps) if is_same_driver and not removes_more else None

    def _core(self, packages: Mapping[str, str]) -> set[str]:
        """Returns the kernel modules, and any CUDA library that is at another version."""
        return {
            name
            for name, version in packages.items()
            if names.module_flavour(name)
            or (names.is_core(name) and names.driver_version(name, version) != self._version)
        }
