"""Resolves a request to one exact apt transaction. Changes nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from gpunode.host.apt.transaction import AptRequest, AptStep, outcome
from gpunode.host.apt.workspace import Workspace
from gpunode.host.system import read_system
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.nvidia.generations import Flavour
from gpunode.vendors.nvidia.install import names, switch_modules
from gpunode.vendors.nvidia.install.catalogue import Catalogue, Selection
from gpunode.vendors.nvidia.install.headers import PREFIX, Headers, find_headers
from gpunode.vendors.nvidia.install.names import Part
from gpunode.vendors.nvidia.install.needs import Needs
from gpunode.vendors.nvidia.install.replacements import Replacer, Resolution
from gpunode.vendors.nvidia.install.request import InstallRequest
from gpunode.vendors.nvidia.install.switch_modules import ModulePackages


@dataclass(frozen=True)
class Plan:
    version: str
    # None if no package is known to hold the module, which only --package can bring about.
    flavour: Flavour | None
    order: AptRequest
    steps: tuple[AptStep, ...]
    # The packages to hold and pin, with their versions.
    members: dict[str, str]
    headers: Headers
    module_packages: ModulePackages
    # The installed driver packages for which the new driver has no replacement.
    unreplaced: tuple[str, ...]

    @property
    def covers_running_kernel(self) -> bool:
        return self.headers.cover_running_kernel and self.module_packages.cover_running_kernel


class Planner:
    def __init__(
        self, root: Root, request: InstallRequest, needs: Needs, ours: frozenset[str]
    ) -> None:
        """`ours` are the members of the set that an earlier run installed."""
        needs.require_branch(request.branch)
        if request.flavour:
            needs.require_flavour(request.flavour)
        self._root = root
        self._request = request
        self._needs = needs
        self._ours = ours

    def plan(self, apt: Workspace) -> Plan:
        installed = apt.installed.versions
        relevant = filter(self._is_relevant, {*apt.package_names(), *installed})
        catalogue = Catalogue(installed, apt.offers(sorted(relevant)))
        parts, rivals = self._driver_parts(installed)
        driver = catalogue.select(parts + self._fabric_parts(), self._request.version)
        wanted = driver.packages | self._toolkit(catalogue)
        prefer = {
            name: version
            for name in filter(names.is_driver, {*catalogue.offered, *installed})
            if (version := catalogue.beside(name, driver.release))
        }
        stale = _at_other_versions(installed, driver)
        obsolete = {name for name in stale - prefer.keys() if self._may_discard(name)}
        remove = (obsolete | rivals.intersection(installed)) - wanted.keys()
        order = AptRequest(wanted, frozenset(remove), prefer)

        # Only a first answer from apt shows whether DKMS is used, and what it would leave behind.
        draft = outcome(installed, steps := apt.simulate(order))
        uses_dkms = any(map(names.is_dkms_module, draft))
        headers = find_headers(self._root, catalogue) if uses_dkms else Headers()
        module_packages = ModulePackages()
        if self._needs.wants_switch_modules(self._request.fabric_manager):
            module_packages = switch_modules.find_packages(self._root, catalogue)
        for_kernels = headers.missing | module_packages.missing
        followers = _at_other_versions(draft, driver) & prefer.keys()
        if more := {**{name: prefer[name] for name in sorted(followers)}, **for_kernels}:
            order = replace(order, install={**more, **wanted})
            steps = apt.simulate(order)

        replacer = Replacer(apt, Resolution(order, steps), driver.version)
        resolution, unreplaced = replacer.resolve(self._settled_families(parts, installed))
        order, steps = resolution.order, resolution.steps

        after = outcome(installed, steps)
        _require_one_version(after, driver)
        members = {
            name: version
            for name, version in after.items()
            if names.driver_version(name, version) == driver.version
            or (name in wanted and names.may_be_held(name))
        }
        flavour = self._resulting_flavour(after)
        return Plan(
            driver.version, flavour, order, steps, members, headers, module_packages, unreplaced
        )

    def _is_relevant(self, name: str) -> bool:
        is_named = name in (*self._request.packages, *names.TOOLKIT, *names.SUBNET_MANAGER)
        is_for_kernel = name.startswith((PREFIX, switch_modules.PACKAGE_PREFIX))
        return is_named or is_for_kernel or names.is_driver(name)

    def _driver_parts(self, installed: Iterable[str]) -> tuple[list[Part], set[str]]:
        """The parts, and the other flavour's packages, which Debian would let stay beside them."""
        request = self._request
        if request.packages:
            return names.named_parts(*request.packages), set()
        chosen = request.flavour or self._needs.choose_flavour(request.branch, _flavours(installed))
        system = read_system(self._root)
        parts = {
            flavour: names.driver_parts(system, request.source, request.branch, flavour)
            for flavour in Flavour
        }
        others = (part for each in parts.values() for part in each if part not in parts[chosen])
        return parts[chosen], {name for part in others for name in part.names}

    def _fabric_parts(self) -> list[Part]:
        request = self._request
        is_wanted = self._needs.wants_fabric_manager(request.fabric_manager)
        if not is_wanted or any(map(names.is_fabric_manager, request.packages)):
            return []
        companions = names.SUBNET_MANAGER if self._needs.subnet_manager else ()
        manager = names.fabric_manager_part(request.source, request.branch)
        return [manager, *names.named_parts(*companions)]

    def _settled_families(self, parts: Iterable[Part], installed: Iterable[str]) -> set[str]:
        """Returns the families of packages whose presence the request itself decides."""
        settled = [name for part in parts for name in part.names]
        choice = self._request.fabric_manager
        if choice is False or (choice is None and self._needs.is_grace_blackwell):
            settled += filter(names.is_fabric_manager, installed)
        return set(map(names.family, settled))

    def _toolkit(self, catalogue: Catalogue) -> dict[str, str | None]:
        if not (wanted := self._request.toolkit_version):
            return {}
        return catalogue.select([Part((name,)) for name in names.TOOLKIT], wanted).packages

    def _may_discard(self, name: str) -> bool:
        return names.is_core(name) or (name in self._ours and names.is_versioned(name))

    def _resulting_flavour(self, after: Iterable[str]) -> Flavour | None:
        modules = sorted(filter(names.module_flavour, after))
        flavours = _flavours(modules)
        if len(flavours | {self._request.flavour} - {None}) > 1:
            raise GpunodeError(
                f"the host would have {listed(modules)}, which is not one flavour of the kernel "
                "module, or not the one asked for: remove the other, or check --package"
            )
        for flavour in flavours:
            self._needs.require_flavour(flavour)
        return next(iter(flavours), None)


def _flavours(packages: Iterable[str]) -> set[Flavour]:
    return set(filter(None, map(names.module_flavour, packages)))


def _at_other_versions(packages: Mapping[str, str], driver: Selection) -> set[str]:
    return {
        name
        for name, version in packages.items()
        if names.driver_version(name, version) not in (None, driver.version)
    }


def _require_one_version(after: Mapping[str, str], driver: Selection) -> None:
    """Ubuntu turns the packages of a retired branch into empty ones that bring in a newer one."""
    if strays := sorted(filter(names.is_core, _at_other_versions(after, driver))):
        brought = listed(f"{name} {after[name]}" for name in strays)
        raise GpunodeError(
            f"the packages of {driver.version} would bring in {brought}: "
            "ask for that version, or use a repository that still has this one"
        )
