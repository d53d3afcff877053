"""Installs a kernel, with the headers that DKMS needs to build a GPU's module for it."""

from collections.abc import Sequence

from gpunode.host import boot
from gpunode.host.apt.additions import NO_PINS, add_packages
from gpunode.host.apt.transaction import InstallMode
from gpunode.host.apt.workspace import open_workspace
from gpunode.host.changes import Changes
from gpunode.util.root import Root


def install_kernel(root: Root, packages: Sequence[str], stage: InstallMode) -> Changes:
    """With no packages, it only says whether another kernel awaits a reboot."""
    changes = Changes()
    if packages:
        with open_workspace(root, NO_PINS) as apt:
            twins = [name.replace("linux-image-", "linux-headers-") for name in packages]
            headers = twins if "dkms" in apt.installed.versions else []
            hint = "See `apt search linux-image`."
            changes.actions = add_packages(apt, packages, stage, hint, headers)
    chosen, running = boot.next_kernel(root), boot.running_kernel(root)
    if chosen and chosen.release != running:
        changes.reboot_needed = True
        changes.warnings.append(
            f"A reboot is needed: {running} runs, and {chosen.release} is next."
        )
    return changes
