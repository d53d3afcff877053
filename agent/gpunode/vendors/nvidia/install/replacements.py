"""Finds replacements in a new driver for the other installed driver packages, such as NVENC's.

Where package names include the branch, apt sees no upgrade from libnvidia-encode-535-server to
libnvidia-encode-570-server. It would remove the old package, or leave it beside a driver that it
does not work with.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from gpunode.host.apt.transaction import AptRequest, AptStep, installed_after
from gpunode.host.apt.workspace import AptError, AptWorkspace
from gpunode.vendors.nvidia.generations import Flavour
from gpunode.vendors.nvidia.install import names

# The name and version of a package that could replace another.
Candidate = tuple[str, str]


@dataclass(frozen=True)
class Transaction:
    """A request to apt, and the steps that apt would take for it."""

    request: AptRequest
    steps: tuple[AptStep, ...]


class ReplacementFinder:
    """Extends a transaction with replacements for the packages that it would leave unusable."""

    def __init__(self, apt: AptWorkspace, base: Transaction, driver_version: str) -> None:
        self._apt = apt
        self._base = base
        self._version = driver_version
        self._installed = apt.installed.versions
        self._after_base = installed_after(self._installed, base.steps)

    def extend(self, ignored_families: Collection[str]) -> tuple[Transaction, tuple[str, ...]]:
        """Returns the extended transaction, and the packages that it still does not replace."""
        # A run that leaves the driver alone must not start changing packages under running jobs.
        if not any(names.is_core(step.name) for step in self._base.steps):
            return self._base, ()
        to_replace = [
            name
            for name in self._unreplaced(self._after_base)
            if names.family(name) not in ignored_families
        ]
        transaction = self._add_replacements({name: self._candidates(name) for name in to_replace})
        remaining = self._unreplaced(installed_after(self._installed, transaction.steps))
        return transaction, tuple(name for name in remaining if name in to_replace)

    def _unreplaced(self, after: Mapping[str, str]) -> list[str]:
        """Returns the installed packages whose family `after` lacks at the driver's version."""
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
            # A tool such as nvidia-settings works with any driver, as long as it stays installed.
            and (names.needs_driver_version(name) or name not in after)
        ]

    def _candidates(self, name: str) -> list[Candidate]:
        """Returns the packages that could replace an installed one, with the best match first."""
        native_name, colon, architecture = name.partition(":")
        request, branch = self._base.request, int(self._version.partition(".")[0])
        is_server = any(map(names.is_server, request.install))
        is_open = Flavour.OPEN in map(names.module_flavour, self._after_base)
        matches = [
            candidate
            for candidate in sorted(request.pins.keys() - request.remove)
            if names.family(candidate) in (names.family(name), names.family(native_name))
            # A name with another branch is a transitional package, which has no files.
            and names.named_branch(candidate) in (None, branch)
        ]
        matches.sort(
            key=lambda candidate: (
                names.is_server(candidate) != is_server,
                names.is_open(candidate) != is_open,
                candidate != native_name,
            )
        )
        suffix = colon + architecture
        return [(match.removesuffix(suffix) + suffix, request.pins[match]) for match in matches]

    def _add_replacements(self, candidates: Mapping[str, list[Candidate]]) -> Transaction:
        """Returns the transaction with as many replacements as apt can install."""
        best = {name: choices[0] for name, choices in candidates.items() if choices}
        if not best:
            return self._base
        if with_all := self._try_adding(self._base, best):
            return with_all
        # The packages are tried one at a time, so that one that fails does not block the others.
        transaction = self._base
        for name, choices in candidates.items():
            for choice in choices:
                if extended := self._try_adding(transaction, {name: choice}):
                    transaction = extended
                    break
        return transaction

    def _try_adding(
        self, transaction: Transaction, replacements: Mapping[str, Candidate]
    ) -> Transaction | None:
        """Returns the transaction with these replacements, or None if they do not fit into it."""
        install = {**dict(replacements.values()), **transaction.request.install}
        remove = transaction.request.remove | (replacements.keys() - install.keys())
        request = replace(transaction.request, install=install, remove=remove)
        try:
            steps = self._apt.simulate(request)
        except AptError:
            return None
        after = installed_after(self._installed, steps)
        # A metapackage could pull in another kernel module, or the libraries of another driver.
        is_same_driver = self._core_packages(after) == self._core_packages(self._after_base)
        removes_other_software = any(
            not names.comes_with_driver(name, self._after_base[name])
            for name in self._installed.keys() & self._after_base.keys() - after.keys()
        )
        if is_same_driver and not removes_other_software:
            return Transaction(request, steps)
        return None

    def _core_packages(self, packages: Mapping[str, str]) -> set[str]:
        """Returns the kernel modules, and any CUDA library that is at another version."""
        return {
            name
            for name, version in packages.items()
            if names.module_flavour(name)
            or (names.is_core(name) and names.driver_version(name, version) != self._version)
        }
