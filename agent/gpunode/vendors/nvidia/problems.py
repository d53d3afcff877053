"""The problems of an NVIDIA host, which both the agent and the doctor report."""

from collections.abc import Iterable, Sequence

from gpunode.model import PciDevice, Problem, Severity, problem_ids
from gpunode.util.text import counted
from gpunode.vendors.nvidia.nvml import report

SEE_KERNEL_LOG = "Look for NVRM lines in `journalctl -k`"
NO_RESTART = "The agent notices it without a restart."


def starting(deadline: float) -> Problem:
    seen = f"NVML is initialising, which may take up to {deadline:g} s"
    fix = "Wait. Running nvidia-persistenced makes it quick."
    return Problem(problem_ids.DRIVER_STARTING, Severity.WARNING, seen, fix)


def no_hardware(passed_through: int) -> Problem:
    if passed_through:
        seen = f"every NVIDIA GPU ({passed_through}) is set aside for virtual machines"
    else:
        seen = "no supported GPU is on the PCI bus"
    fix = "If this host should have GPUs, look for them with `lspci -k`."
    return Problem(problem_ids.HARDWARE_ABSENT, Severity.WARNING, seen, fix)


def module_missing(gpus: Sequence[PciDevice]) -> Problem:
    found = (
        f"the PCI bus has {counted(len(gpus), 'NVIDIA GPU')}"
        if gpus
        else "the PCI bus cannot be read"
    )
    seen = f"{found}, and the nvidia module is not loaded"
    fix = f"Install the driver. {NO_RESTART} If it is installed, run `gpunode prepare`."
    if any(gpu.driver == "nouveau" for gpu in gpus):
        seen += ": nouveau is bound to the hardware"
        fix = "Install NVIDIA's driver, blacklist nouveau, run `update-initramfs -u` and reboot."
    return Problem(problem_ids.DRIVER_MODULE_MISSING, Severity.FAULT, seen, fix)


def library_missing() -> Problem:
    seen = "libnvidia-ml.so.1 is not installed where the dynamic loader can find it"
    fix = f"Install libnvidia-ml1 (Debian) or nvidia-utils-N-server (Ubuntu). {NO_RESTART}"
    return Problem(problem_ids.DRIVER_LIBRARY_MISSING, Severity.FAULT, seen, fix)


def version_mismatch(module_version: str | None, library: str = "libnvidia-ml.so.1") -> Problem:
    seen = f"{library} does not match the loaded module ({module_version or 'unknown'})"
    fix = "The driver was upgraded while its module was loaded: drain the node and reboot."
    return Problem(problem_ids.DRIVER_MISMATCH, Severity.FAULT, seen, fix)


def nvml_failed(cause: str) -> Problem:
    fix = f"{SEE_KERNEL_LOG}. The agent keeps trying."
    return Problem(problem_ids.DRIVER_FAILED, Severity.FAULT, f"NVML failed: {cause}", fix)


def nvml_hung(cause: str) -> Problem:
    fix = f"{SEE_KERNEL_LOG}. gpunode keeps trying, but a hung driver usually needs a reboot."
    return Problem(problem_ids.DRIVER_HUNG, Severity.FAULT, f"NVML hangs: {cause}", fix)


def gpu_failed(index: int, address: str | None, failure: report.Failure) -> Problem:
    place = f" at {address}" if address else ""
    seen = f"NVML cannot read GPU {index}{place}: {failure.message}"
    action = "reset the GPU" if failure.code == report.RESET_REQUIRED else "reboot"
    fix = f"{SEE_KERNEL_LOG}. If the fault stays, drain the node and {action}."
    return Problem(problem_ids.GPU_UNREADABLE, Severity.FAULT, seen, fix)


def gpus_unlisted(gpus: Sequence[PciDevice]) -> Problem:
    places = ", ".join(f"{gpu.address} (driver: {gpu.driver or 'none'})" for gpu in gpus)
    seen = f"NVML does not list {counted(len(gpus), 'NVIDIA GPU')} on the PCI bus: {places}"
    return Problem(problem_ids.GPU_UNLISTED, Severity.FAULT, seen, f"{SEE_KERNEL_LOG}.")


def events_unavailable(cause: str) -> Problem:
    seen = f"NVML gives no events ({cause}), so Xids are known from the kernel log alone"
    return Problem(
        problem_ids.DRIVER_NO_EVENTS,
        Severity.WARNING,
        seen,
        "Nothing: GPUs are advertised as usual.",
    )


def nodes_missing(paths: Iterable[str]) -> Problem:
    seen = f"device nodes are missing or stale: {', '.join(sorted(paths))}"
    fix = "The agent is trying to create them. If they do not appear, run `gpunode prepare`."
    return Problem(problem_ids.DEVICES_MISSING, Severity.FAULT, seen, fix)


def node_unknown(index: int) -> Problem:
    seen = f"neither NVML nor /proc says which device node belongs to GPU {index}"
    return Problem(problem_ids.DEVICES_UNKNOWN, Severity.FAULT, seen, f"{SEE_KERNEL_LOG}.")


def cuda_missing(version: str, is_certain: bool) -> Problem:
    """Returns the problem of a missing libcuda, which is only a warning unless `is_certain`."""
    library = f"libcuda.so.{version}" if version else "libcuda.so"
    seen = f"{library} is not installed, so pods would get no CUDA"
    fix = f"Install libcuda1 (Debian) or libnvidia-compute-N-server (Ubuntu). {NO_RESTART}"
    return Problem(
        problem_ids.INJECTION_NO_CUDA, Severity.FAULT if is_certain else Severity.WARNING, seen, fix
    )


def no_toolkit() -> Problem:
    seen = "envvar and volume-mounts need NVIDIA's container runtime, which was not found"
    fix = "Remove the strategy from the config to use `auto`, or install the container toolkit."
    return Problem(problem_ids.INJECTION_NO_TOOLKIT, Severity.WARNING, seen, fix)


def extra_missing(name: str, is_required: bool) -> Problem:
    severity = Severity.FAULT if is_required else Severity.WARNING
    seen = f"the configuration asks for {name}, and the host has no device node for it"
    return Problem(
        problem_ids.INJECTION_EXTRA_MISSING,
        severity,
        seen,
        f"Provide the device node. {NO_RESTART}",
    )


def no_hooks(cause: str) -> Problem:
    """Returns the note for pods that get the direct Allocate response, under which no hook runs."""
    return Problem(
        problem_ids.INJECTION_NO_HOOKS,
        Severity.NOTE,
        seen=f"pods get the direct Allocate response, which cannot update their ld cache: {cause}",
        fix=(
            "Use CDI, with containerd 1.7.2 or later, kubelet 1.31 or later and `gpunode runtime "
            "configure`. Alternatively, put /usr/local/nvidia/lib64 first in such a pod's "
            "LD_LIBRARY_PATH."
        ),
        why=(
            "An image whose ld cache names an older compat libcuda, and whose LD_LIBRARY_PATH "
            "lacks /usr/local/nvidia/lib64, fails with CUDA error 803. vLLM 0.9 and 0.10 do."
        ),
    )
