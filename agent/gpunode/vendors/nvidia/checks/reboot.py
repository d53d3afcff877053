"""Checks whether the GPUs will still work after the next reboot."""

import shlex
from collections.abc import Iterator

from gpunode.host import boot, modules
from gpunode.host.modules import ModuleFile
from gpunode.model import CheckOptions, Fact, Problem, Severity, Stage, problem_ids
from gpunode.util.root import Root
from gpunode.vendors.checks import at_next_boot, reboot_warning
from gpunode.vendors.nvidia import kernel, processes
from gpunode.vendors.nvidia.checks import fabric, loading
from gpunode.vendors.nvidia.checks.module import BLACKLIST_NOUVEAU, REBUILD_INITRAMFS
from gpunode.vendors.nvidia.library import find_library


def examine(root: Root, options: CheckOptions) -> Iterator[Fact | Problem]:
    if not (gpus := kernel.find_host_gpus(root)):
        return
    current = boot.NextKernel(boot.running_kernel(root), "as now, since /boot shows none")
    chosen = boot.next_kernel(root) or current
    yield Fact(Stage.REBOOT, f"starts kernel {chosen.release} ({chosen.reason})")
    module = loading.find_module(root, chosen.release, options.timeout)
    if fault := loading.why_unusable(root, chosen.release, module, gpus):
        yield at_next_boot(fault)
    if module:
        yield from _examine_surroundings(root, chosen.release, module)
        yield from _examine_jobs(root, module)


def _examine_surroundings(root: Root, release: str, module: ModuleFile) -> Iterator[Problem]:
    """Checks what the module needs in the next boot: its library, no nouveau, and the fabric."""
    library = find_library(root)
    if library and library.version and module.version not in (None, library.version):
        seen = f"kernel {release} has module {module.version}, and the library is {library.version}"
        yield reboot_warning(
            problem_ids.REBOOT_MISMATCH, seen, f"dkms autoinstall -k {shlex.quote(release)}"
        )
    has_nouveau = modules.find_file(root, release, "nouveau")
    if has_nouveau and not modules.blacklisting_file(root, "nouveau"):
        seen = "nouveau is not blacklisted, and may bind to the cards first"
        yield reboot_warning(
            problem_ids.REBOOT_NOUVEAU, seen, f"{BLACKLIST_NOUVEAU} && {REBUILD_INITRAMFS}"
        )
    yield from fabric.examine_next_boot(root, release)


def _examine_jobs(root: Root, module: ModuleFile) -> Iterator[Problem]:
    """Yields a note if a new module is waiting for a reboot that would end running jobs."""
    running = kernel.module_version(root), kernel.loaded_flavour(root)
    is_due = kernel.is_loaded(root) and running != (module.version, loading.flavour_of(module))
    if is_due and (jobs := processes.jobs(root)):
        seen = f"a different module loads at the next boot, and the GPUs are in use by {jobs}"
        why, fix = "A reboot now would end those jobs.", "kubectl drain NODE --ignore-daemonsets"
        yield Problem(problem_ids.REBOOT_GPUS_IN_USE, Severity.NOTE, seen, fix, why=why)
