"""What NVIDIA's support asks for. Not nvidia-bug-report.sh, which lists the arguments of jobs."""

import asyncio
import json
import re
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial

from gpunode.base.clock import Clock
from gpunode.base.errors import GpunodeError
from gpunode.base.root import Root
from gpunode.hardware.child import Child
from gpunode.hardware.nvidia import kernel
from gpunode.hardware.nvidia.checks.devices import suffice_for_nvml
from gpunode.hardware.nvidia.client import ask_worker
from gpunode.host import programs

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
        worker = Child(worker_command, Clock(), stderr=subprocess.DEVNULL)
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
