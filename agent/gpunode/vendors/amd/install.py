"""Installs the amdgpu kernel module and its firmware on a host that lacks them.

This only adds missing packages. It never replaces the driver under a running job.
"""

from collections.abc import Callable, Sequence

from gpunode.host import modules
from gpunode.host.apt.additions import add_packages
from gpunode.host.apt.transaction import InstallMode
from gpunode.host.apt.workspace import open_workspace
from gpunode.host.changes import Changes
from gpunode.host.kernel_packages import running_and_next_kernels
from gpunode.host.os_release import read_os_release
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.amd import kernel

FIRMWARE_DIRECTORIES = ("/lib/firmware/amdgpu", "/lib/firmware/updates/amdgpu")


def has_firmware(root: Root) -> bool:
    return any(map(root.names, FIRMWARE_DIRECTORIES))


def has_module(root: Root, release: str) -> bool:
    """Returns whether a kernel has amdgpu, either built in or as a module file."""
    is_built_in = modules.is_built_in(root, release, kernel.MODULE)
    return is_built_in or modules.find_file(root, release, kernel.MODULE) is not None


def install_driver(
    root: Root, packages: Sequence[str], pause_agent: Callable[[], None], mode: InstallMode
) -> Changes:
    """Installs `packages`, such as AMD's own amdgpu-dkms, or by default the distribution's.

    `pause_agent` is called before the installation. Otherwise the agent could load the module
    before its firmware is in place.
    """
    actions = []
    with open_workspace(root) as apt:
        wanted = _with_headers(root, packages) if packages else _distribution_packages(root)
        if missing := [name for name in wanted if name not in apt.installed.versions]:
            hint = "On Debian, enable the non-free-firmware component to get the firmware."
            actions = add_packages(apt, missing, mode, hint, before_install=pause_agent)
    # If the module is not loaded yet, no reboot is needed, because the kernel role loads it.
    has_unbound_gpu = any(gpu.driver is None for gpu in kernel.find_host_gpus(root))
    if kernel.is_loaded(root) and (actions or has_unbound_gpu):
        warning = "A reboot is needed: amdgpu was loaded before all of its packages were installed."
        return Changes(actions=actions, warnings=[warning], reboot_needed=True)
    return Changes(actions=actions)


def _with_headers(root: Root, packages: Sequence[str]) -> list[str]:
    """Returns the packages, and the missing kernel headers if DKMS has a module to build."""
    uses_dkms = any(name.endswith("-dkms") for name in packages)
    releases = running_and_next_kernels(root) if uses_dkms else []
    lacking = [release for release in releases if not modules.has_headers(root, release)]
    return [*packages, *(f"linux-headers-{release}" for release in lacking)]


def _distribution_packages(root: Root) -> list[str]:
    """Returns the distribution's packages for the firmware and the modules that are missing."""
    is_ubuntu = read_os_release(root).id == "ubuntu"
    firmware = "linux-firmware" if is_ubuntu else "firmware-amd-graphics"
    releases = running_and_next_kernels(root)
    lacking = [release for release in releases if not has_module(root, release)]
    if lacking and not is_ubuntu:
        is_cloud = any("-cloud-" in release for release in lacking)
        raise GpunodeError(
            f"kernel {listed(lacking)} has no amdgpu module"
            + (", because Debian's cloud kernels leave it out" if is_cloud else "")
            + ". Install the standard kernel, or use AMD's module with --amd-package amdgpu-dkms."
        )
    modules = [f"linux-modules-extra-{release}" for release in lacking]
    return modules if has_firmware(root) else [firmware, *modules]
