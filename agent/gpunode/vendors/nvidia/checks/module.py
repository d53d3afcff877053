"""The module in the running kernel."""

from collections.abc import Iterator, Sequence

from gpunode.host import boot, module_files
from gpunode.model import (
    CheckOptions,
    Fact,
    PciDevice,
    Problem,
    Severity,
    Stage,
    problem_ids,
)
from gpunode.util.root import Root
from gpunode.util.text import listed, version_key
from gpunode.vendors.checks import module_fault
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.checks import loading

BLACKLIST_NOUVEAU = "echo 'blacklist nouveau' >>/etc/modprobe.d/nouveau.conf"
REBUILD_INITRAMFS = "update-initramfs -u -k all"


def examine(root: Root, options: CheckOptions) -> Iterator[Fact | Problem]:
    gpus = kernel.find_host_gpus(root)
    if held := [gpu for gpu in gpus if gpu.driver == "nouveau"]:
        yield _held_by_nouveau(root, held)
    if kernel.is_loaded(root):
        version = kernel.module_version(root)
        flavour = None if options.simulated else kernel.loaded_flavour(root)
        yield Fact(Stage.MODULE, " ".join(filter(None, ("nvidia", version, flavour))))
        if fault := loading.why_unsupported(gpus, flavour, version):
            yield fault
        yield from _compare_with_minimum(version, options)
    elif gpus:
        yield from _examine_unloaded(root, gpus, options, is_held=bool(held))


def _examine_unloaded(
    root: Root, gpus: Sequence[PciDevice], options: CheckOptions, is_held: bool
) -> Iterator[Fact | Problem]:
    yield Fact(Stage.MODULE, "nvidia is not loaded")
    release = boot.running_kernel(root)
    module = loading.find_module(root, release, options.timeout)
    if fault := loading.why_unusable(root, release, module, gpus):
        yield fault
    elif module and not is_held:
        seen = f"{module.path} ({module.version or 'no version'}) is installed and not loaded"
        yield module_fault(problem_ids.DRIVER_MODULE_UNLOADED, seen, "gpunode prepare")
    yield from _compare_with_minimum(module.version if module else None, options)


def _compare_with_minimum(version: str | None, options: CheckOptions) -> Iterator[Problem]:
    minimum = options.minimum_driver_version
    if version and minimum and version_key(version) < version_key(minimum):
        yield Problem(
            problem_ids.DRIVER_TOO_OLD,
            Severity.FAULT,
            seen=f"the nvidia driver is {version}, and at least {minimum} is wanted",
            fix=loading.INSTALL,
            why="Images built for a newer CUDA do not start on an older driver.",
        )


def _held_by_nouveau(root: Root, held: Sequence[PciDevice]) -> Problem:
    seen = f"nouveau holds {listed(gpu.address for gpu in held)}"
    fix = f"{REBUILD_INITRAMFS}  # then drain the node and reboot"
    if place := module_files.blacklisting_file(root, "nouveau"):
        seen += f", though {place} blacklists it: the initramfs or this boot is older than that"
    else:
        fix = f"{BLACKLIST_NOUVEAU} && {fix}"
    why = "NVIDIA's module cannot take a card that another driver holds."
    return Problem(problem_ids.DRIVER_NOUVEAU, Severity.FAULT, seen, fix, why=why)
