"""Why a kernel, the running one or the next, cannot drive these GPUs."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from gpunode.host import module_files
from gpunode.host.module_files import ModuleFile
from gpunode.model import PciDevice
from gpunode.util.root import Root
from gpunode.util.text import listed, version_key
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.generations import Flavour, generation, with_consoles_marked

# Debian renames the file after its package, and reaches it through modprobe's install rules.
MODULE_NAMES = r"nvidia(_current(_open)?|_tesla(_\d+)?|_legacy_\d+xx)?"
INSTALL = "gpunode driver install --version VERSION"


@dataclass(frozen=True)
class Obstacle:
    kind: str
    seen: str
    fix: str


def find_module(root: Root, release: str, timeout: float) -> ModuleFile | None:
    path = module_files.find(root, release, MODULE_NAMES)
    return module_files.describe(root, path, timeout) if path else None


def obstacle_to_loading(
    root: Root, release: str, module: ModuleFile | None, gpus: Sequence[PciDevice]
) -> Obstacle | None:
    if module is None:
        return _why_absent(root, release)
    if module.built_for not in (None, release):
        seen = f"{module.path} was built for kernel {module.built_for}, not {release}"
        return Obstacle("module_foreign", seen, f"dkms autoinstall -k {shlex.quote(release)}")
    if place := module_files.disabling_file(root, kernel.MODULE):
        seen = f"the nvidia module is switched off in {place}"
        return Obstacle("module_disabled", seen, f"Take that rule out of {place}.")
    return _signature_obstacle(root, module) or misfit(gpus, flavour_of(module), module.version)


def flavour_of(module: ModuleFile) -> Flavour:
    return Flavour.OPEN if "MIT" in (module.licence or "") else Flavour.PROPRIETARY


def misfit(
    gpus: Sequence[PciDevice], flavour: Flavour | None, version: str | None
) -> Obstacle | None:
    """Returns why a module that loads would leave some of these GPUs alone, if it would.

    It may leave a console card alone, unless the running module drives that card.
    """
    marked = with_consoles_marked(gpus, flavour, version)
    gpus = [gpu for gpu in marked if not gpu.is_ignored or gpu.driver == kernel.MODULE]
    branch = version_key(version or "")[:1]
    for gpu in gpus:
        needs = generation(gpu)
        alike = listed(each.address for each in gpus if generation(each) == needs)
        if needs.last_branch and branch > (needs.last_branch,):
            seen = f"driver {version} no longer runs {needs.name} GPUs: {alike}"
            fix = f"gpunode driver install --version {needs.last_branch}"
            return Obstacle("branch_too_new", seen, fix)
        if needs.first_branch and (0,) < branch < (needs.first_branch,):
            seen = f"driver {version} is older than {needs.name} GPUs: {alike}"
            fix = f"gpunode driver install --version {needs.first_branch}  # or newer"
            return Obstacle("branch_too_old", seen, fix)
        if flavour and needs.only_flavour and flavour is not needs.only_flavour:
            seen = f"the {flavour.value} module cannot run {needs.name} GPUs: {alike}"
            fix = f"{INSTALL} --flavour {needs.only_flavour.value}"
            return Obstacle("wrong_flavour", seen, fix)
    return None


def _why_absent(root: Root, release: str) -> Obstacle:
    seen = f"kernel {release} has no nvidia module"
    build = f"dkms autoinstall -k {shlex.quote(release)}"
    if sources := module_files.dkms_sources(root, kernel.MODULE):
        if module_files.has_headers(root, release):
            seen += f": DKMS has not built {listed(sources)} for it"
            return Obstacle("dkms_unbuilt", seen, build)
        seen += f", and no headers for DKMS to build {listed(sources)} with"
        headers = shlex.quote(f"linux-headers-{release}")
        return Obstacle("headers_missing", seen, f"apt install {headers} && {build}")
    releases = root.names("/lib/modules") or ()
    if others := [each for each in releases if module_files.find(root, each, MODULE_NAMES)]:
        seen += f", though {listed(others)} has"
    return Obstacle("module_missing", seen, INSTALL)


def _signature_obstacle(root: Root, module: ModuleFile) -> Obstacle | None:
    if not module_files.requires_signatures(root):
        return None
    ubuntu_key = "/var/lib/shim-signed/mok/MOK.der"
    key = ubuntu_key if root.exists(ubuntu_key) else "/var/lib/dkms/mok.pub"
    enrol = f"mokutil --import {key}  # then reboot, and confirm at the console"
    refusal = "under Secure Boot or lockdown, the kernel refuses"
    if module.signer is None:
        seen = f"{refusal} {module.path}, which is unsigned"
        return Obstacle("unsigned", seen, f"Reinstall the DKMS package to sign it, then: {enrol}")
    if module_files.is_distrusted(root, module.signer):
        seen = f"{refusal} {module.path}, whose key ({module.signer}) is not enrolled"
        return Obstacle("key_not_enrolled", seen, enrol)
    return None
