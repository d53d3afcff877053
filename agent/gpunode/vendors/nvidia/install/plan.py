"""Turns an installation request into one exact apt transaction, without changing the host."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain

from gpunode.host.apt.transaction import AptRequest, AptStep, installed_after
from gpunode.host.apt.workspace import AptWorkspace
from gpunode.host.os_release import read_os_release
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.nvidia.generations import Flavour
from gpunode.vendors.nvidia.install import names, switch_modules
from gpunode.vendors.nvidia.install.catalogue import Catalogue, Selection
from gpunode.vendors.nvidia.install.names import WantedPackage
from gpunode.vendors.nvidia.install.needs import DriverNeeds
from gpunode.vendors.nvidia.install.per_kernel import HEADERS_PREFIX, KernelPackages, find_headers
from gpunode.vendors.nvidia.install.replacements import ReplacementFinder, Transaction
from gpunode.vendors.nvidia.install.request import InstallRequest


@dataclass(frozen=True)
class InstallPlan:
    """The apt transaction that installs a driver, and what the host will have afterwards."""

    version: str
    # None if no package is known to contain the kernel module, which only --package can cause.
    flavour: Flavour | None
    apt_request: AptRequest
    steps: tuple[AptStep, ...]
    # The packages to pin and hold, with their versions.
    pinned: dict[str, str]
    headers: KernelPackages
    # The packages with the InfiniBand modules that Fabric Manager needs.
    extra_modules: KernelPackages
    # The installed driver packages for which the new driver has no replacement.
    unreplaced: tuple[str, ...]

    @property
    def covers_running_kernel(self) -> bool:
        """Whether the running kernel will have the headers and the extra modules that it needs."""
        return self.headers.cover_running_kernel and self.extra_modules.cover_running_kernel

    def actions(self) -> list[str]:
        """Returns the steps as actions for `Changes`.

        An action repeats that its package has no replacement, because the roles show the actions
        but not the warnings before they act.
        """
        return [
            f"{step}, with no replacement" if step.name in self.unreplaced else str(step)
            for step in self.steps
        ]

    def warnings(self) -> list[str]:
        """Returns warnings about the unreplaced packages, which are removed or stop working."""
        removed = {step.name for step in self.steps if step.after is None}
        unreplaced = set(self.unreplaced)
        consequences = {
            "be removed": unreplaced & removed,
            "stay at the old version and not work with the new driver": unreplaced - removed,
        }
        return [
            f"Driver {self.version} has no installable replacement for "
            f"{', '.join(sorted(packages))}, which will {consequence}."
            for consequence, packages in consequences.items()
            if packages
        ]


class Planner:
    """Makes the plan for one request. It refuses a driver that does not support the GPUs.

    `pinned_before` are the packages that an earlier run installed and pinned.
    """

    def __init__(
        self, root: Root, request: InstallRequest, needs: DriverNeeds, pinned_before: frozenset[str]
    ) -> None:
        needs.require_branch(request.branch)
        if request.flavour:
            needs.require_flavour(request.flavour)
        self._root = root
        self._request = request
        self._needs = needs
        self._pinned_before = pinned_before

    def plan(self, apt: AptWorkspace) -> InstallPlan:
        """Returns the plan, made from the packages that `apt` knows of so far."""
        installed = apt.installed.versions
        relevant = filter(self._is_relevant, {*apt.package_names(), *installed})
        catalogue = Catalogue(installed, apt.available_versions(sorted(relevant)))
        packages, other_flavour = self._driver_packages(installed)
        driver = catalogue.select(packages + self._fabric_packages(), self._request.version)
        wanted = driver.packages | self._toolkit_packages(catalogue)
        pins = {
            name: version
            for name in filter(names.is_driver, {*catalogue.available, *installed})
            if (version := catalogue.matching_version(name, driver.package_version))
        }
        outdated = _at_other_versions(installed, driver)
        obsolete = {name for name in outdated - pins.keys() if self._may_remove(name)}
        remove = (obsolete | other_flavour.intersection(installed)) - wanted.keys()
        apt_request = AptRequest(wanted, frozenset(remove), pins)

        # Only a first simulation shows whether DKMS is used, and which packages apt would leave
        # at another driver's version.
        steps = apt.simulate(apt_request)
        draft = installed_after(installed, steps)
        uses_dkms = any(map(names.is_dkms_module, draft))
        headers = find_headers(self._root, catalogue) if uses_dkms else KernelPackages()
        extra_modules = KernelPackages()
        if self._needs.wants_switch_modules(self._request.fabric_manager):
            extra_modules = switch_modules.find_packages(self._root, catalogue)
        left_behind = sorted(_at_other_versions(draft, driver) & pins.keys())
        updates = {name: pins[name] for name in left_behind}
        if additions := {**updates, **headers.missing, **extra_modules.missing}:
            apt_request = replace(apt_request, install={**additions, **wanted})
            steps = apt.simulate(apt_request)

        finder = ReplacementFinder(apt, Transaction(apt_request, steps), driver.version)
        transaction, unreplaced = finder.extend(self._requested_families(packages, installed))

        after = installed_after(installed, transaction.steps)
        _require_one_version(after, driver)
        pinned = {
            name: version
            for name, version in after.items()
            if names.driver_version(name, version) == driver.version
            or (name in wanted and names.may_be_held(name))
        }
        return InstallPlan(
            driver.version,
            self._resulting_flavour(after),
            transaction.request,
            transaction.steps,
            pinned,
            headers,
            extra_modules,
            unreplaced,
        )

    def _is_relevant(self, name: str) -> bool:
        """Returns whether planning may need the available versions of a package."""
        is_named = name in (*self._request.packages, *names.TOOLKIT, *names.SUBNET_MANAGER)
        is_per_kernel = name.startswith((HEADERS_PREFIX, switch_modules.PACKAGE_PREFIX))
        return is_named or is_per_kernel or names.is_driver(name)

    def _driver_packages(self, installed: Iterable[str]) -> tuple[list[WantedPackage], set[str]]:
        """Returns the driver's packages, and the names of those that only the other flavour has.

        The latter must be removed explicitly, because Debian lets both flavours be installed.
        """
        request = self._request
        if request.packages:
            return names.wanted_packages(*request.packages), set()
        chosen = request.flavour or self._needs.choose_flavour(request.branch, _flavours(installed))
        system = read_os_release(self._root)
        by_flavour = {
            flavour: names.driver_packages(system, request.source, request.branch, flavour)
            for flavour in Flavour
        }
        unwanted = set(chain(*by_flavour.values())).difference(by_flavour[chosen])
        return by_flavour[chosen], {name for package in unwanted for name in package.names}

    def _fabric_packages(self) -> list[WantedPackage]:
        """Returns Fabric Manager's packages, unless they are unwanted or --package names one."""
        request = self._request
        is_wanted = self._needs.wants_fabric_manager(request.fabric_manager)
        if not is_wanted or any(map(names.is_fabric_manager, request.packages)):
            return []
        subnet_manager = names.SUBNET_MANAGER if self._needs.subnet_manager else ()
        fabric_manager = names.fabric_manager_package(request.source, request.branch)
        return [fabric_manager, *names.wanted_packages(*subnet_manager)]

    def _toolkit_packages(self, catalogue: Catalogue) -> dict[str, str | None]:
        if not (version := self._request.toolkit_version):
            return {}
        packages = [WantedPackage((name,)) for name in names.TOOLKIT]
        return catalogue.select(packages, version).packages

    def _requested_families(
        self, packages: Iterable[WantedPackage], installed: Iterable[str]
    ) -> set[str]:
        """Returns the package families that the request installs or declines by itself."""
        decided = [name for package in packages for name in package.names]
        choice = self._request.fabric_manager
        if choice is False or (choice is None and self._needs.is_grace_blackwell):
            decided += filter(names.is_fabric_manager, installed)
        return set(map(names.family, decided))

    def _may_remove(self, name: str) -> bool:
        """Returns whether to remove a package that does not exist at the new driver's version."""
        was_pinned = name in self._pinned_before
        return names.is_core(name) or (was_pinned and names.needs_driver_version(name))

    def _resulting_flavour(self, after: Iterable[str]) -> Flavour | None:
        """Returns the flavour that the host will have. Raises unless it is the one that fits."""
        modules = sorted(filter(names.module_flavour, after))
        flavours = _flavours(modules)
        if len(flavours | {self._request.flavour} - {None}) > 1:
            raise GpunodeError(
                f"the host would have {listed(modules)}, which is either both flavours of the "
                "kernel module or not the one asked for. Remove the unwanted package, or check "
                "--package."
            )
        for flavour in flavours:
            self._needs.require_flavour(flavour)
        return next(iter(flavours), None)


def _flavours(packages: Iterable[str]) -> set[Flavour]:
    return set(filter(None, map(names.module_flavour, packages)))


def _at_other_versions(packages: Mapping[str, str], driver: Selection) -> set[str]:
    """Returns the packages that were built for a driver version other than the selected one."""
    return {
        name
        for name, version in packages.items()
        if names.driver_version(name, version) not in (None, driver.version)
    }


def _require_one_version(after: Mapping[str, str], driver: Selection) -> None:
    """Raises if the host would have the kernel module or CUDA library of another driver version.

    Ubuntu turns the packages of a retired branch into transitional ones that pull in a newer one.
    """
    if mismatched := sorted(filter(names.is_core, _at_other_versions(after, driver))):
        packages = listed(f"{name} {after[name]}" for name in mismatched)
        raise GpunodeError(
            f"the packages of driver {driver.version} would pull in {packages}. "
            "Ask for that version, or use a repository that still has this one."
        )
