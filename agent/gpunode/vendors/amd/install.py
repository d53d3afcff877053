"""Installs what amdgpu lacks. It adds packages, and never changes one under a running job."""

import re
from collections.abc import Callable, Sequence

from gpunode.host import boot, module_files
from gpunode.host.apt.additions import NO_PINS, add_packages
from gpunode.host.apt.transaction import InstallMode
from gpunode.host.apt.workspace import open_workspace
from gpunode.host.changes import Changes
from gpunode.host.system import read_system
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.amd import kernel

FIRMWARE_DIRECTORIES = ("/lib/firmware/amdgpu", "/lib/firmware/updates/amdgpu")


def has_firmware(root: Root) -> bool:
    return any(map(root.names, FIRMWARE_DIRECTORIES))


def has_module(root: Root, release: str) -> bool:
    is_built_in = module_files.is_built_in(root, release, kernel.MODULE)
    return is_built_in or module_files.find(root, release, kernel.MODULE) is not None


def install_driver(
    root: Root, packages: Sequence[str], pause_agent: Callable[[], None], stage: InstallMode
) -> Changes:
    """Installs `packages`, such as AMD's own amdgpu-dkms, or else the distribution's.

    `pause_agent` is called first, or the agent could load the module before its firmware is in.
    """
    with open_workspace(root, NO_PINS) as apt:
        wanted = _with_headers(root, packages) if packages else _of_distribution(root)
        missing = [name for name in wanted if name not in apt.installed.versions]
        hint = "On Debian, firmware is in the component non-free-firmware."
        if not missing:
            return _outcome(root, [])
        return _outcome(root, add_packages(apt, missing, stage, hint, before_install=pause_agent))


def _kernels(root: Root) -> set[str]:
    chosen = boot.next_kernel(root)
    return {boot.running_kernel(root), *([chosen.release] if chosen else [])}


def _with_headers(root: Root, packages: Sequence[str]) -> list[str]:
    is_built = any(name.endswith("-dkms") for name in packages)
    lacking = (each for each in _kernels(root) if not module_files.has_headers(root, each))
    return [*packages, *(sorted(f"linux-headers-{each}" for each in lacking) if is_built else ())]


def _of_distribution(root: Root) -> list[str]:
    is_ubuntu = read_system(root).id == "ubuntu"
    firmware = "linux-firmware" if is_ubuntu else "firmware-amd-graphics"
    lacking = sorted(each for each in _kernels(root) if not has_module(root, each))
    if lacking and not is_ubuntu:
        is_cloud = any(re.search(r"-cloud-", each) for each in lacking)
        raise GpunodeError(
            f"kernel {listed(lacking)} has no amdgpu module"
            + (", as Debian's cloud kernels have none" if is_cloud else "")
            + ": install the standard kernel, or name AMD's module with --amd-package amdgpu-dkms"
        )
    modules = [f"linux-modules-extra-{each}" for each in lacking]
    return modules if has_firmware(root) else [firmware, *modules]


def _outcome(root: Root, actions: list[str]) -> Changes:
    """A module that is not loaded yet needs no reboot: the kernel role loads it."""
    is_stranded = any(gpu.driver is None for gpu in kernel.find_host_gpus(root))
    if kernel.is_loaded(root) and (actions or is_stranded):
        warning = "A reboot is needed: amdgpu was loaded before all of its parts were there."
        return Changes(actions=actions, warnings=[warning], reboot_needed=True)
    return Changes(actions=actions)
