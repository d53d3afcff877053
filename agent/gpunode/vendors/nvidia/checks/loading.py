"""Finds why the nvidia module of a kernel, the running one or the next, cannot run the GPUs."""

import shlex
from collections.abc import Sequence

from gpunode.host import modules
from gpunode.host.modules import ModuleFile
from gpunode.model import PciDevice, Problem, problem_ids
from gpunode.util.root import Root
from gpunode.util.text import listed, version_key
from gpunode.vendors.checks import module_disabled, module_fault
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.generations import Flavour, generation, with_consoles_marked

# Debian names the file after its package, and loads it through modprobe's install rules.
MODULE_NAMES = r"nvidia(_current(_open)?|_tesla(_\d+)?|_legacy_\d+xx)?"
INSTALL = "gpunode driver install --version VERSION"


def find_module(root: Root, release: str, timeout: float) -> ModuleFile | None:
    path = modules.find_file(root, release, MODULE_NAMES)
    return modules.describe_file(root, path, timeout) if path else None


def why_unusable(
    root: Root, release: str, module: ModuleFile | None, gpus: Sequence[PciDevice]
) -> Problem | None:
    """Returns the first fault that keeps this kernel's module from loading or running the GPUs."""
    if module is None:
        return _why_absent(root, release)
    if module.built_for not in (None, release):
        seen = f"{module.path} was built for kernel {module.built_for}, not {release}"
        return module_fault(
            problem_ids.DRIVER_MODULE_FOREIGN, seen, f"dkms autoinstall -k {shlex.quote(release)}"
        )
    if file := modules.disabling_file(root, kernel.MODULE):
        return module_disabled(kernel.MODULE, file)
    return _why_untrusted(root, module) or why_unsupported(gpus, flavour_of(module), module.version)


def flavour_of(module: ModuleFile) -> Flavour:
    return Flavour.OPEN if "MIT" in (module.licence or "") else Flavour.PROPRIETARY


def why_unsupported(
    gpus: Sequence[PciDevice], flavour: Flavour | None, version: str | None
) -> Problem | None:
    """Returns the fault of a module that loads but does not support all of these GPUs, if any.

    An unsupported display card is no fault, unless the running module is bound to that card.
    """
    marked = with_consoles_marked(gpus, flavour, version)
    gpus = [gpu for gpu in marked if not gpu.is_ignored or gpu.driver == kernel.MODULE]
    branch = version_key(version or "")[:1]
    for gpu in gpus:
        needs = generation(gpu)
        addresses = listed(card.address for card in gpus if generation(card) == needs)
        if needs.last_branch and branch > (needs.last_branch,):
            seen = f"driver {version} no longer runs {needs.name} GPUs: {addresses}"
            fix = f"gpunode driver install --version {needs.last_branch}"
            return module_fault(problem_ids.DRIVER_BRANCH_TOO_NEW, seen, fix)
        if needs.first_branch and (0,) < branch < (needs.first_branch,):
            seen = f"driver {version} is older than {needs.name} GPUs: {addresses}"
            fix = f"gpunode driver install --version {needs.first_branch}  # or newer"
            return module_fault(problem_ids.DRIVER_BRANCH_TOO_OLD, seen, fix)
        if flavour and needs.only_flavour and flavour is not needs.only_flavour:
            seen = f"the {flavour.value} module cannot run {needs.name} GPUs: {addresses}"
            fix = f"{INSTALL} --flavour {needs.only_flavour.value}"
            return module_fault(problem_ids.DRIVER_WRONG_FLAVOUR, seen, fix)
    return None


def _why_absent(root: Root, release: str) -> Problem:
    seen = f"kernel {release} has no nvidia module"
    build = f"dkms autoinstall -k {shlex.quote(release)}"
    if sources := modules.dkms_sources(root, kernel.MODULE):
        if modules.has_headers(root, release):
            seen += f": DKMS has not built {listed(sources)} for it"
            return module_fault(problem_ids.DRIVER_DKMS_UNBUILT, seen, build)
        seen += f", and no headers for DKMS to build {listed(sources)} with"
        headers = shlex.quote(f"linux-headers-{release}")
        return module_fault(
            problem_ids.DRIVER_HEADERS_MISSING, seen, f"apt install {headers} && {build}"
        )
    releases = root.names("/lib/modules") or ()
    if others := [name for name in releases if modules.find_file(root, name, MODULE_NAMES)]:
        seen += f", though {listed(others)} has"
    return module_fault(problem_ids.DRIVER_MODULE_MISSING, seen, INSTALL)


def _why_untrusted(root: Root, module: ModuleFile) -> Problem | None:
    if not modules.requires_signatures(root):
        return None
    ubuntu_key = "/var/lib/shim-signed/mok/MOK.der"
    key = ubuntu_key if root.exists(ubuntu_key) else "/var/lib/dkms/mok.pub"
    enrol = f"mokutil --import {key}  # then reboot, and confirm at the console"
    refusal = "under Secure Boot or lockdown, the kernel refuses"
    if module.signer is None:
        seen = f"{refusal} {module.path}, which is unsigned"
        return module_fault(
            problem_ids.DRIVER_UNSIGNED,
            seen,
            f"Reinstall the DKMS package to sign it, then: {enrol}",
        )
    if modules.is_distrusted(root, module.signer):
        seen = f"{refusal} {module.path}, whose key ({module.signer}) is not enrolled"
        return module_fault(problem_ids.DRIVER_KEY_NOT_ENROLLED, seen, enrol)
    return None
