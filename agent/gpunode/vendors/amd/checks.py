"""The doctor's checks of amdgpu. They read no file that could block during a GPU reset."""

import re
import shlex
from collections.abc import Iterator, Sequence
from functools import partial

from gpunode.host import boot, modules, systemd
from gpunode.model import (
    Check,
    CheckOptions,
    Fact,
    PciDevice,
    Problem,
    Severity,
    Stage,
    problem_ids,
)
from gpunode.util.root import Root
from gpunode.util.text import counted, listed
from gpunode.vendors.amd import kernel, models
from gpunode.vendors.amd.install import has_firmware, has_module
from gpunode.vendors.amd.kernel import KFD_NODE, MODULE
from gpunode.vendors.amd.topology import read_topology
from gpunode.vendors.checks import at_next_boot, examine_access, module_disabled, module_fault

INSTALL = "gpunode driver install"
KERNEL_LOG = "journalctl -k --grep 'amdgpu|kfd'"
NO_JOBS = "The GPU can run nothing."
UNIT = "gpunode.service"


def driver_checks(root: Root, options: CheckOptions) -> list[Check]:
    """Returns the checks, of which a host without AMD GPUs has none."""
    gpus = kernel.find_host_gpus(root)
    if not gpus:
        return []
    checks = [
        Check(Stage.MODULE, "the amdgpu module", partial(_examine_module, root, gpus)),
        Check(Stage.DEVICES, "KFD and its device nodes", partial(_examine_devices, root, gpus)),
        Check(Stage.DEVICES, "the agent's unit", partial(_examine_hardening, root)),
    ]
    # A host whose only AMD GPU is an APU for its display does not depend on amdgpu.
    if not options.simulated and any(map(models.is_discrete, gpus)):
        checks.append(Check(Stage.REBOOT, "amdgpu at the next boot", partial(_examine_boot, root)))
    return checks


def _examine_module(root: Root, gpus: Sequence[PciDevice]) -> Iterator[Fact | Problem]:
    if not kernel.is_loaded(root):
        yield Fact(Stage.MODULE, "amdgpu is not loaded")
        yield _why_unloadable(root, boot.running_kernel(root)) or module_fault(
            problem_ids.DRIVER_MODULE_UNLOADED,
            "amdgpu is installed and not loaded",
            "gpunode prepare",
        )
        return
    yield Fact(Stage.MODULE, f"amdgpu {kernel.module_version(root) or 'of the kernel'}")
    if unbound := [gpu.address for gpu in gpus if gpu.driver != MODULE]:
        seen, fix = f"amdgpu is not bound to {listed(unbound)}", KERNEL_LOG
        if not has_firmware(root):
            seen, fix = f"{seen}, and has no firmware", f"{INSTALL}  # then reboot"
        yield Problem(problem_ids.GPU_UNBOUND, Severity.FAULT, seen, fix, why=NO_JOBS)


def _examine_devices(root: Root, gpus: Sequence[PciDevice]) -> Iterator[Fact | Problem]:
    bound = [gpu for gpu in gpus if gpu.driver == MODULE]
    partitions = read_topology(root, [gpu.address for gpu in bound]).partitions
    if unlisted := [
        gpu.address for gpu in bound if models.is_discrete(gpu) and not partitions[gpu.address]
    ]:
        seen = f"KFD does not list {listed(unlisted)}"
        yield Problem(problem_ids.GPU_NO_COMPUTE, Severity.FAULT, seen, KERNEL_LOG, why=NO_JOBS)
    working = [partition for of_gpu in partitions.values() for partition in of_gpu]
    if not working:
        return
    yield Fact(Stage.DEVICES, f"KFD lists {counted(len(working), 'GPU node')}")
    nodes = [KFD_NODE, *(node for partition in working for node in partition.device_nodes)]
    if missing := [node for node in nodes if root.device_number(node) is None]:
        seen, fix = f"missing: {listed(missing)}", "findmnt /dev  # it must be a devtmpfs"
        yield Problem(problem_ids.DEVICES_KFD_MISSING, Severity.FAULT, seen, fix, why=NO_JOBS)
    needed = (node for node in nodes if node not in missing and "/card" not in node)
    fix = "udevadm trigger --subsystem-match=drm --subsystem-match=kfd  # for the group render"
    yield from examine_access(root, list(needed), "render", problem_ids.DEVICES_RENDER_GROUP, fix)


def _examine_hardening(root: Root) -> Iterator[Problem]:
    # ProtectClock and DeviceAllow each restrict the device policy too.
    settings = systemd.properties(
        root, UNIT, "PrivateDevices", "ProtectClock", "DevicePolicy", "DeviceAllow"
    )
    restricting = [
        name
        for name, value in settings.items()
        if name != "LoadState" and not _is_unrestricted(value)
    ]
    if restricting:
        yield Problem(
            problem_ids.AGENT_HARDENED,
            Severity.FAULT,
            seen=f"{UNIT} has {listed(sorted(restricting))} set",
            fix=f"systemctl cat {UNIT}  # and remove those settings from its drop-in",
            why="KFD shows a GPU only to a process that may open its render node.",
        )


def _is_unrestricted(setting: str) -> bool:
    return bool(re.fullmatch("|no|auto", setting))


def _examine_boot(root: Root) -> Iterator[Fact | Problem]:
    chosen = boot.next_kernel(root)
    release = chosen.release if chosen else boot.running_kernel(root)
    yield Fact(Stage.REBOOT, f"amdgpu was checked in kernel {release}")
    if fault := _why_unloadable(root, release):
        yield at_next_boot(fault)


def _why_unloadable(root: Root, release: str) -> Problem | None:
    """Returns the fault that keeps amdgpu from running the GPUs under this kernel, if any."""
    if not has_module(root, release):
        has_sources = modules.dkms_sources(root, MODULE)
        fix = f"dkms autoinstall -k {shlex.quote(release)}" if has_sources else INSTALL
        seen = f"kernel {release} has no amdgpu module"
        return module_fault(problem_ids.DRIVER_MODULE_MISSING, seen, fix)
    if file := modules.disabling_file(root, MODULE):
        return module_disabled(MODULE, file)
    # A newer amdgpu binds to accelerators even with mode setting off.
    is_bound = any(gpu.driver == MODULE for gpu in kernel.find_host_gpus(root))
    command_line = set((root.read("/proc/cmdline") or "").split())
    if command_line & {"nomodeset", "amdgpu.modeset=0"} and not is_bound:
        seen = "the kernel's command line turns mode setting off, so amdgpu does not load"
        fix = "Remove nomodeset from /etc/default/grub, and run update-grub."
        return module_fault(problem_ids.DRIVER_MODULE_DISABLED, seen, fix)
    if not has_firmware(root):
        seen = "amdgpu's firmware is not installed"
        return module_fault(problem_ids.DRIVER_FIRMWARE_MISSING, seen, INSTALL)
    return None
