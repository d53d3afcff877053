"""Whether the GPUs will come back from the next reboot."""

import shlex
from collections.abc import Iterator

from gpunode.base.root import Root
from gpunode.hardware.nvidia import kernel, users
from gpunode.hardware.nvidia.checks import fabric, obstacles
from gpunode.hardware.nvidia.checks.module import BLACKLIST_NOUVEAU, REBUILD_INITRAMFS
from gpunode.hardware.nvidia.checks.obstacles import Obstacle
from gpunode.hardware.nvidia.library import find_library
from gpunode.host import boot, module_files
from gpunode.host.module_files import ModuleFile
from gpunode.model import Fact, Finding, Inquiry, Link, Severity


def examine(root: Root, inquiry: Inquiry) -> Iterator[Fact | Finding]:
    if not kernel.find_host_gpus(root):
        return
    unseen = boot.NextKernel(boot.running_kernel(root), "as now, since /boot shows none")
    chosen = boot.next_kernel(root) or unseen
    yield Fact(Link.REBOOT, f"starts kernel {chosen.release} ({chosen.reason})")
    module = obstacles.find_module(root, chosen.release, inquiry.patience)
    for obstacle in _obstacles(root, chosen.release, module):
        why = "The node would come back from its next reboot without working GPUs."
        name = f"reboot.{obstacle.kind}"
        yield Finding(name, Link.REBOOT, Severity.WARNING, obstacle.seen, why, obstacle.fix)
    if module:
        yield from _examine_jobs(root, module)


def _obstacles(root: Root, release: str, module: ModuleFile | None) -> Iterator[Obstacle]:
    gpus = kernel.find_host_gpus(root)
    if obstacle := obstacles.obstacle_to_loading(root, release, module, gpus):
        yield obstacle
    if module is None:
        return

    library = find_library(root)
    if library and library.version and module.version not in (None, library.version):
        seen = f"kernel {release} has module {module.version}, and the library is {library.version}"
        yield Obstacle("mismatch", seen, f"dkms autoinstall -k {shlex.quote(release)}")
    has_nouveau = module_files.find(root, release, "nouveau")
    if has_nouveau and not module_files.blacklisting_file(root, "nouveau"):
        seen = "nouveau is not blacklisted, and may take the cards first"
        yield Obstacle("nouveau", seen, f"{BLACKLIST_NOUVEAU} && {REBUILD_INITRAMFS}")
    yield from fabric.obstacles_at_boot(root, release)


def _examine_jobs(root: Root, module: ModuleFile) -> Iterator[Finding]:
    running = kernel.module_version(root), kernel.loaded_flavour(root)
    is_due = kernel.is_loaded(root) and running != (module.version, obstacles.flavour_of(module))
    if is_due and (jobs := users.jobs(root)):
        seen = f"another module awaits a reboot, and the GPUs are in use by {jobs}"
        why, fix = "A reboot now would end those jobs.", "kubectl drain NODE --ignore-daemonsets"
        yield Finding("reboot.gpus_in_use", Link.REBOOT, Severity.NOTE, seen, why, fix)
