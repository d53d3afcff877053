"""The InfiniBand kernel modules through which Fabric Manager reaches NVLink 5 switches."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpunode.host import boot, module_files, modules, units
from gpunode.host.apt.additions import NO_PINS, add_packages
from gpunode.host.apt.transaction import InstallMode
from gpunode.host.apt.workspace import open_workspace
from gpunode.host.tuning.boot_modules import is_active
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.nvidia.install.catalogue import Catalogue, NotOfferedError
from gpunode.vendors.nvidia.install.headers import kernel_metapackage_twins
from gpunode.vendors.nvidia.install.needs import read_needs

# The kernel loads mlx5_ib when it finds the card, but nothing in the kernel asks for ib_umad.
MAD_MODULE = "ib_umad"
NAMES = ("mlx5_ib", MAD_MODULE)
# systemd loads these before it starts any ordinary service, Fabric Manager included.
BOOT_FILE = "/etc/modules-load.d/gpunode-nvswitch.conf"
BOOT_LIST = "".join(f"{name}\n" for name in NAMES)
# Some of Ubuntu's kernels keep the modules in a package that is not installed by default.
PACKAGE_PREFIX = "linux-modules-extra-"


@dataclass(frozen=True)
class ModulePackages:
    """The packages to install so that the host's kernels have the modules."""

    # None leaves the choice of version to apt.
    missing: dict[str, str | None] = field(default_factory=dict)
    cover_running_kernel: bool = True


def wanted_modules(root: Root) -> list[str]:
    """Returns the modules that this host's hardware needs, which for most hosts is none."""
    return list(NAMES) if read_needs(root).subnet_manager else []


def unloaded(root: Root) -> list[str]:
    """Returns the modules that are neither loaded nor built into the running kernel."""
    return [name for name in NAMES if not is_active(root, name)]


def absent_from(root: Root, release: str) -> list[str]:
    """Returns the modules that a kernel has neither as a file nor built in."""
    return [
        name
        for name in NAMES
        if not module_files.find(root, release, name)
        and not module_files.is_built_in(root, release, name)
    ]


def to_load(root: Root) -> list[str]:
    """Returns the modules to load now. In a chroot there are none: its kernel is the builder's."""
    return unloaded(root) if units.has_systemd(root) else []


def load(root: Root, names: Sequence[str]) -> list[str]:
    """Loads those of the modules that are not loaded yet, and returns a warning per failure."""
    warnings = []
    for name in names:
        try:
            if not is_active(root, name):
                modules.load(root, name)
        except GpunodeError as error:
            warnings.append(f"Fabric Manager cannot start: {error}. See `gpunode doctor`.")
    return warnings


def find_packages(root: Root, catalogue: Catalogue) -> ModulePackages:
    """Returns what the running and the next kernel need. Raises if the next one cannot have it."""
    running = boot.running_kernel(root)
    upcoming = chosen.release if (chosen := boot.next_kernel(root)) else running
    lacking = {
        release
        for release in (running, upcoming)
        if absent_from(root, release) and PACKAGE_PREFIX + release not in catalogue.installed
    }
    unobtainable = {
        release for release in lacking if PACKAGE_PREFIX + release not in catalogue.offered
    }
    if upcoming in unobtainable:
        raise NotOfferedError(
            f"kernel {upcoming}, which boots next, has no {listed(absent_from(root, upcoming))}, "
            "so Fabric Manager could not start: install a kernel with InfiniBand support first, "
            f"or on Ubuntu add a repository that offers {PACKAGE_PREFIX}{upcoming}"
        )
    missing: dict[str, str | None] = {
        PACKAGE_PREFIX + release: None for release in sorted(lacking - unobtainable)
    }
    if missing:
        missing |= kernel_metapackage_twins(catalogue, PACKAGE_PREFIX)
    return ModulePackages(missing, running not in unobtainable)


def install_for_kernels(
    root: Root, kernel_packages: Sequence[str], stage: InstallMode
) -> list[str]:
    """Adds the extra modules of new kernels where the host uses them, and returns the actions."""
    twins = [
        name.replace("linux-image-", PACKAGE_PREFIX)
        for name in kernel_packages
        if name.startswith("linux-image-")
    ]
    if not twins or not wanted_modules(root):
        return []
    with open_workspace(root, NO_PINS) as apt:
        if not any(name.startswith(PACKAGE_PREFIX) for name in apt.installed.versions):
            return []
        return add_packages(apt, [], stage, hint="", if_offered=twins)
