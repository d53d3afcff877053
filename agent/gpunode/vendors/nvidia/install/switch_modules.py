"""The InfiniBand kernel modules through which Fabric Manager reaches NVLink 5 switches."""

from collections.abc import Sequence

from gpunode.host import modules, systemd
from gpunode.host.apt.additions import add_packages
from gpunode.host.apt.transaction import InstallMode
from gpunode.host.apt.workspace import open_workspace
from gpunode.host.tuning.boot_modules import is_active
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.nvidia.install.catalogue import Catalogue
from gpunode.vendors.nvidia.install.needs import read_driver_needs
from gpunode.vendors.nvidia.install.per_kernel import (
    KernelPackages,
    find_kernel_packages,
    missing_metapackages,
)

# The kernel loads mlx5_ib when it finds the card, but it never loads ib_umad by itself.
MAD_MODULE = "ib_umad"
MODULES = ("mlx5_ib", MAD_MODULE)
# systemd loads the modules in this file before it starts any service such as Fabric Manager.
BOOT_FILE = "/etc/modules-load.d/gpunode-nvswitch.conf"
BOOT_LIST = "".join(f"{name}\n" for name in MODULES)
# Some of Ubuntu's kernels keep the modules in a package that is not installed by default.
PACKAGE_PREFIX = "linux-modules-extra-"


def wanted_modules(root: Root) -> list[str]:
    """Returns the modules that this host's hardware needs, which for most hosts is none."""
    return list(MODULES) if read_driver_needs(root).subnet_manager else []


def unloaded(root: Root) -> list[str]:
    """Returns the modules that are neither loaded nor built into the running kernel."""
    return [name for name in MODULES if not is_active(root, name)]


def missing_from_kernel(root: Root, release: str) -> list[str]:
    """Returns the modules that a kernel has neither as a file nor built in."""
    return [
        name
        for name in MODULES
        if not modules.find_file(root, release, name)
        and not modules.is_built_in(root, release, name)
    ]


def to_load(root: Root) -> list[str]:
    """Returns the modules to load now.

    There are none in a chroot, because the running kernel belongs to the image's builder.
    """
    return unloaded(root) if systemd.has_systemd(root) else []


def load(root: Root, names: Sequence[str]) -> list[str]:
    """Loads those of the modules that are not loaded yet, and returns a warning per failure."""
    warnings = []
    for name in names:
        try:
            if not is_active(root, name):
                modules.load(root, name)
        except GpunodeError as error:
            warnings.append(f"Fabric Manager cannot start: {error}. Run `gpunode doctor`.")
    return warnings


def find_packages(root: Root, catalogue: Catalogue) -> KernelPackages:
    """Returns the packages that give the running and the next kernel the modules.

    Raises NotAvailableError if the next kernel cannot get them.
    """
    packages = find_kernel_packages(
        root,
        catalogue,
        PACKAGE_PREFIX,
        is_needed=lambda release: bool(missing_from_kernel(root, release)),
        describe_failure=lambda release: (
            f"kernel {release}, which boots next, "
            f"has no {listed(missing_from_kernel(root, release))}, "
            "so Fabric Manager could not start. Install a kernel with InfiniBand support first, "
            f"or on Ubuntu add a repository that has {PACKAGE_PREFIX}{release}."
        ),
    )
    if packages.missing:
        packages.missing.update(missing_metapackages(catalogue, PACKAGE_PREFIX))
    return packages


def install_for_kernels(root: Root, kernel_packages: Sequence[str], mode: InstallMode) -> list[str]:
    """Installs linux-modules-extra for new kernels, and returns the actions.

    This is done only on a host that needs the modules and already has such a package.
    """
    extra_packages = [
        name.replace("linux-image-", PACKAGE_PREFIX)
        for name in kernel_packages
        if name.startswith("linux-image-")
    ]
    if not extra_packages or not wanted_modules(root):
        return []
    with open_workspace(root) as apt:
        if not any(name.startswith(PACKAGE_PREFIX) for name in apt.installed.versions):
            return []
        return add_packages(apt, [], mode, if_available=extra_packages)
