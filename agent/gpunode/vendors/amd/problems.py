"""The problems of an AMD host that the agent reports."""

from collections.abc import Iterable, Sequence

from gpunode.model import PciDevice, Problem, Severity, problem_ids
from gpunode.util.text import counted, listed

SEE_KERNEL_LOG = "Look for amdgpu lines in `journalctl -k`"
REBOOT_IF_IT_STAYS = f"{SEE_KERNEL_LOG}. If the fault stays, drain the node and reboot."


def no_hardware() -> Problem:
    fix = "If this host should have GPUs, look for them with `lspci -k -d 1002:`."
    return Problem(
        problem_ids.HARDWARE_ABSENT,
        Severity.WARNING,
        "this host has no AMD GPU that it can use",
        fix,
    )


def module_missing(gpus: Sequence[PciDevice]) -> Problem:
    seen = f"the PCI bus has {counted(len(gpus), 'AMD GPU')}, and the amdgpu module is not loaded"
    fix = "`gpunode doctor` says why. Once it is loaded, the agent notices it without a restart."
    return Problem(problem_ids.DRIVER_MODULE_MISSING, Severity.FAULT, seen, fix)


def reader_failed(cause: str, is_hung: bool) -> Problem:
    seen = f"amdgpu's files cannot be read: {cause}"
    if is_hung:
        return Problem(problem_ids.DRIVER_HUNG, Severity.FAULT, seen, REBOOT_IF_IT_STAYS)
    return Problem(problem_ids.DRIVER_FAILED, Severity.FAULT, seen, REBOOT_IF_IT_STAYS)


def unreadable(index: int, address: str, cause: str) -> Problem:
    seen = f"GPU {index} at {address} cannot be read: {cause}"
    return Problem(problem_ids.GPU_UNREADABLE, Severity.FAULT, seen, REBOOT_IF_IT_STAYS)


def unbound(index: int, address: str) -> Problem:
    seen = f"amdgpu is loaded, but is not bound to GPU {index} at {address}"
    fix = f"{SEE_KERNEL_LOG}, or run `gpunode doctor`: its firmware may be missing."
    return Problem(problem_ids.GPU_UNBOUND, Severity.FAULT, seen, fix)


def no_compute(index: int, address: str) -> Problem:
    seen = f"KFD does not list GPU {index} at {address}, so it can run no job"
    fix = f"{SEE_KERNEL_LOG}, or run `gpunode doctor`: a unit's hardening may hide it."
    return Problem(problem_ids.GPU_NO_COMPUTE, Severity.FAULT, seen, fix)


def nodes_missing(paths: Iterable[str]) -> Problem:
    seen = f"these device nodes are missing: {listed(sorted(paths))}"
    fix = "The kernel creates them in /dev when amdgpu loads. `gpunode doctor` says more."
    return Problem(problem_ids.DEVICES_MISSING, Severity.FAULT, seen, fix)
