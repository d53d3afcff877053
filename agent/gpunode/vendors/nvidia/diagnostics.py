"""What NVIDIA's support asks for. Not nvidia-bug-report.sh, which lists the arguments of jobs."""

import asyncio
import json
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial

from gpunode.host import programs
from gpunode.model import Check, CheckOptions
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.worker_client import WorkerProcess
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.checks import driver_checks
from gpunode.vendors.nvidia.checks.devices import suffice_for_nvml
from gpunode.vendors.nvidia.labels import operator_labels
from gpunode.vendors.nvidia.nvml.client import ask_worker

# Up to the next heading that we know, or the next GPU.
PROCESS_LIST = re.compile(
    r"^    Processes\b.*?(?=^    Capabilities$|^GPU [0-9A-F]+:|\Z)", re.M | re.S
)


def steps(
    root: Root, worker_command: Sequence[str], timeout: float
) -> dict[str, Callable[[], str]]:
    return {
        "nvidia/nvml.json": partial(_nvml, root, worker_command, timeout),
        "nvidia/nvidia-smi.txt": partial(_nvidia_smi, root, timeout),
        "nvidia/proc.txt": partial(_proc, root),
    }


def _require_driver(root: Root) -> None:
    """As root, NVML would load the module and make device nodes."""
    if not suffice_for_nvml(root):
        raise GpunodeError("the driver is not loaded, or has no device nodes")


def _nvml(root: Root, worker_command: Sequence[str], timeout: float) -> str:
    async def ask() -> str:
        worker = WorkerProcess(worker_command, Clock(), stderr=subprocess.DEVNULL)
        try:
            return json.dumps(asdict(await ask_worker(worker, timeout)), indent=2)
        finally:
            await worker.stop()

    _require_driver(root)
    return asyncio.run(ask())


def _nvidia_smi(root: Root, timeout: float) -> str:
    _require_driver(root)
    # With a dead GPU it fails, and what it says then is the evidence.
    done = programs.run(root, "nvidia-smi", "--query", timeout=0.9 * timeout, check=False)
    return PROCESS_LIST.sub("", done.stdout) + done.stderr


def _proc(root: Root) -> str:
    gpus = (f"gpus/{address}/information" for address in root.names(f"{kernel.PROC}/gpus") or ())
    return root.read_all(f"{kernel.PROC}/{name}" for name in ("version", "params", *gpus))


@dataclass(frozen=True)
class NvidiaDiagnostics:
    """The Diagnostics interface for NVIDIA's GPUs."""

    root: Root
    worker_command: Sequence[str]

    operator_labels = staticmethod(operator_labels)

    def checks(self, options: CheckOptions) -> Sequence[Check]:
        return driver_checks(self.root, self.worker_command, options)

    def evidence(self, timeout: float) -> Mapping[str, Callable[[], str]]:
        has_nothing = kernel.find_gpus(self.root) == () and not kernel.is_loaded(self.root)
        return {} if has_nothing else steps(self.root, self.worker_command, timeout)
