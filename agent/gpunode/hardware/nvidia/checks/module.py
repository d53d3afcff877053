"""The module in the running kernel."""

from collections.abc import Iterator, Sequence

from gpunode.base.root import Root
from gpunode.base.text import listed, version_key
from gpunode.hardware.nvidia import kernel
from gpunode.hardware.nvidia.checks import obstacles
from gpunode.hardware.nvidia.checks.obstacles import Obstacle
from gpunode.host import boot, module_files
from gpunode.model import Fact, Finding, Inquiry, Link, PciDevice, Severity

BLACKLIST_NOUVEAU = "echo 'blacklist nouveau' >>/etc/modprobe.d/nouveau.conf"
REBUILD_INITRAMFS = "update-initramfs -u -k all"
NO_MODULE = "Without its module the GPU can run nothing."


def examine(root: Root, inquiry: Inquiry) -> Iterator[Fact | Finding]:
    gpus = kernel.find_host_gpus(root)
    if held := [gpu for gpu in gpus if gpu.driver == "nouveau"]:
        yield _held_by_nouveau(root, held)
    if kernel.is_loaded(root):
        version = kernel.module_version(root)
        flavour = None if inquiry.simulated else kernel.loaded_flavour(root)
        yield Fact(Link.MODULE, " ".join(filter(None, ("nvidia", version, flavour))))
        if obstacle := obstacles.misfit(gpus, flavour, version):
            yield _fault(obstacle)
        yield from _compare_with_minimum(version, inquiry)
    elif gpus:
        yield from _examine_unloaded(root, gpus, inquiry, is_held=bool(held))


def _examine_unloaded(
    root: Root, gpus: Sequence[PciDevice], inquiry: Inquiry, is_held: bool
) -> Iterator[Fact | Finding]:
    yield Fact(Link.MODULE, "nvidia is not loaded")
    release = boot.running_kernel(root)
    module = obstacles.find_module(root, release, inquiry.patience)
    if obstacle := obstacles.obstacle_to_loading(root, release, module, gpus):
        yield _fault(obstacle)
    elif module and not is_held:
        seen = f"{module.path} ({module.version or 'no version'}) is installed and not loaded"
        fix = "gpunode prepare"
        yield Finding("driver.module_unloaded", Link.MODULE, Severity.FAULT, seen, NO_MODULE, fix)
    yield from _compare_with_minimum(module.version if module else None, inquiry)


def _compare_with_minimum(version: str | None, inquiry: Inquiry) -> Iterator[Finding]:
    minimum = inquiry.minimum_driver_version
    if version and minimum and version_key(version) < version_key(minimum):
        yield Finding(
            "driver.too_old",
            Link.MODULE,
            Severity.FAULT,
            f"the nvidia driver is {version}, and at least {minimum} is wanted",
            "Images built for a newer CUDA do not start on an older driver.",
            obstacles.INSTALL,
        )


def _held_by_nouveau(root: Root, held: Sequence[PciDevice]) -> Finding:
    seen = f"nouveau holds {listed(gpu.address for gpu in held)}"
    fix = f"{REBUILD_INITRAMFS}  # then drain the node and reboot"
    if place := module_files.blacklisting_file(root, "nouveau"):
        seen += f", though {place} blacklists it: the initramfs or this boot is older than that"
    else:
        fix = f"{BLACKLIST_NOUVEAU} && {fix}"
    why = "NVIDIA's module cannot take a card that another driver holds."
    return Finding("driver.nouveau", Link.MODULE, Severity.FAULT, seen, why, fix)


def _fault(obstacle: Obstacle) -> Finding:
    name = f"driver.{obstacle.kind}"
    return Finding(name, Link.MODULE, Severity.FAULT, obstacle.seen, NO_MODULE, obstacle.fix)
