"""Whether the GPUs will come back from the next reboot."""

import shlex
from collections.abc import Iterator

from gpunode.host import boot, module_files
from gpunode.host.module_files import ModuleFile
from gpunode.model import CheckOptions, Fact, Problem, ProblemId, Severity, Stage, problem_ids
from gpunode.util.root import Root
from gpunode.vendors.nvidia import kernel, processes
from gpunode.vendors.nvidia.checks import fabric, obstacles
from gpunode.vendors.nvidia.checks.module import BLACKLIST_NOUVEAU, REBUILD_INITRAMFS
from gpunode.vendors.nvidia.checks.obstacles import Obstacle
from gpunode.vendors.nvidia.library import find_library


def examine(root: Root, options: CheckOptions) -> Iterator[Fact | Problem]:
    if not kernel.find_host_gpus(root):
        return
    unseen = boot.NextKernel(boot.running_kernel(root), "as now, since /boot shows none")
    chosen = boot.next_kernel(root) or unseen
    yield Fact(Stage.REBOOT, f"starts kernel {chosen.release} ({chosen.reason})")
    module = obstacles.find_module(root, chosen.release, options.timeout)
    for obstacle in _obstacles(root, chosen.release, module):
        why = "The node would come back from its next reboot without working GPUs."
        name = f"reboot.{obstacle.kind}"
        yield Problem(
            ProblemId(name),
            Severity.WARNING,
            obstacle.seen,
            obstacle.fix,
            why=why,
            found_at=Stage.REBOOT,
        )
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


def _examine_jobs(root: Root, module: ModuleFile) -> Iterator[Problem]:
    running = kernel.module_version(root), kernel.loaded_flavour(root)
    is_due = kernel.is_loaded(root) and running != (module.version, obstacles.flavour_of(module))
    if is_due and (jobs := processes.jobs(root)):
        seen = f"another module awaits a reboot, and the GPUs are in use by {jobs}"
        why, fix = "A reboot now would end those jobs.", "kubectl drain NODE --ignore-daemonsets"
        yield Problem(problem_ids.REBOOT_GPUS_IN_USE, Severity.NOTE, seen, fix, why=why)
