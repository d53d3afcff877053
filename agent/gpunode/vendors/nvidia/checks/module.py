"""Checks the nvidia module of the running kernel."""

from collections.abc import Iterator, Sequence

from gpunode.host import boot, modules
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
    """Checks that the module is loaded and supports the GPUs, or says why it is not loaded."""
    gpus = kernel.find_host_gpus(root)
    if on_nouveau := [gpu for gpu in gpus if gpu.driver == "nouveau"]:
        yield _nouveau_fault(root, on_nouveau)
    if kernel.is_loaded(root):
        version = kernel.module_version(root)
        flavour = None if options.simulated else kernel.loaded_flavour(root)
        yield Fact(Stage.MODULE, " ".join(filter(None, ("nvidia", version, flavour))))
        if fault := loading.why_unsupported(gpus, flavour, version):
            yield fault
        yield from _compare_with_minimum(version, options)
    elif gpus:
        yield from _examine_unloaded(root, gpus, options, has_nouveau=bool(on_nouveau))


def _examine_unloaded(
    root: Root, gpus: Sequence[PciDevice], options: CheckOptions, has_nouveau: bool
) -> Iterator[Fact | Problem]:
    yield Fact(Stage.MODULE, "nvidia is not loaded")
    release = boot.running_kernel(root)
    module = loading.find_module(root, release, options.timeout)
    if fault := loading.why_unusable(root, release, module, gpus):
        yield fault
    elif module and not has_nouveau:
        seen = f"{module.path} ({module.version or 'no version'}) is installed and not loaded"
        yield module_fault(problem_ids.DRIVER_MODULE_UNLOADED, seen, "gpunode prepare")
    yield from _compare_with_minimum(module.version if module else None, options)


def _compare_with_minimum(version: str | None, options: CheckOptions) -> Iterator[Problem]:
    minimum = options.minimum_driver_version
    if version and minimum and version_key(version) < version_key(minimum):
        yield Problem(
            problem_ids.DRIVER_TOO_OLD,
            Severity.FAULT,
            seen=f"the nvidia driver is {version}, and at least {minimum} is required",
            fix=loading.INSTALL,
            why="Images built for a newer CUDA do not start on an older driver.",
        )


def _nouveau_fault(root: Root, on_nouveau: Sequence[PciDevice]) -> Problem:
    seen = f"nouveau is bound to {listed(gpu.address for gpu in on_nouveau)}"
    fix = f"{REBUILD_INITRAMFS}  # then drain the node and reboot"
    if file := modules.blacklisting_file(root, "nouveau"):
        seen += f", though {file} blacklists it: the initramfs or this boot is older than that"
    else:
        fix = f"{BLACKLIST_NOUVEAU} && {fix}"
    why = "NVIDIA's module cannot use a card that another driver is bound to."
    return Problem(problem_ids.DRIVER_NOUVEAU, Severity.FAULT, seen, fix, why=why)
