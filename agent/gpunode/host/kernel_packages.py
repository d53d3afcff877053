"""Installs a kernel, with the headers that DKMS needs to build the GPU driver's module for it."""

from collections.abc import Sequence

from gpunode.host import boot
from gpunode.host.apt.additions import add_packages
from gpunode.host.apt.transaction import InstallMode
from gpunode.host.apt.workspace import open_workspace
from gpunode.host.changes import Changes
from gpunode.util.root import Root


def running_and_next_kernels(root: Root) -> list[str]:
    """Returns the releases that a driver must support: the running kernel and the next boot's."""
    next_kernel = boot.next_kernel(root)
    return sorted({boot.running_kernel(root), *([next_kernel.release] if next_kernel else [])})


def install_kernel(root: Root, packages: Sequence[str], mode: InstallMode) -> Changes:
    """Installs or upgrades kernel packages, and their headers if the host has DKMS.

    Even with no packages, the result says whether a reboot would start another kernel.
    """
    changes = Changes()
    if packages:
        with open_workspace(root) as apt:
            headers = [name.replace("linux-image-", "linux-headers-") for name in packages]
            has_dkms = "dkms" in apt.installed.versions
            hint = "`apt search linux-image` lists the kernels that are available."
            changes.actions = add_packages(apt, packages, mode, hint, headers if has_dkms else [])
    next_kernel, running = boot.next_kernel(root), boot.running_kernel(root)
    if next_kernel and next_kernel.release != running:
        changes.reboot_needed = True
        changes.warnings.append(
            f"A reboot is needed: kernel {running} is running, and the next boot will start "
            f"{next_kernel.release}."
        )
    return changes
