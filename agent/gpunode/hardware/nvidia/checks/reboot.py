"""Whether the GPUs will come back from the next reboot."""

import shlex
from collections.abc import Iterator

from gpunode.base.root import Root
from gpunode.hardware.nvidia import kernel
from gpunode.hardware.nvidia.checks import fabric, obstacles
from gpunode.hardware.nvidia.checks.library import find_library
from gpunode.hardware.nvidia.checks.module import BLACKLIST_NOUVEAU, REBUILD_INITRAMFS
from gpunode.hardware.nvidia.checks.obstacles import Obstacle
from gpunode.host import boot, module_files, units
from gpunode.model import Fact, Finding, Inquiry, Link, Severity


def examine(root: Root, inquiry: Inquiry) -> Iterator[Fact | Finding]:
    if not kernel.find_host_gpus(root):
        return
    unseen = boot.NextKernel(boot.running_kernel(root), "as now, since /boot shows none")
    chosen = boot.next_kernel(root) or unseen
    yield Fact(Link.REBOOT, f"starts kernel {chosen.release} ({chosen.reason})")
    for obstacle in _obstacles(root, chosen.release, inquiry):
        why = "The node would come back from its next reboot without working GPUs."
        name = f"reboot.{obstacle.kind}"
        yield Finding(name, Link.REBOOT, Severity.WARNING, obstacle.seen, why, obstacle.fix)


def _obstacles(root: Root, release: str, inquiry: Inquiry) -> Iterator[Obstacle]:
    module = obstacles.find_module(root, release, inquiry.patience)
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
    if kernel.find_switches(root):
        state = units.properties(root, fabric.UNIT, "UnitFileState").get("UnitFileState")
        if state == "disabled":
            seen = f"{fabric.UNIT} is not enabled"
            yield Obstacle("fabric_disabled", seen, f"systemctl enable {fabric.UNIT}")
