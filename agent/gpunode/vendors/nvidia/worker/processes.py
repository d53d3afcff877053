"""The processes that have a context on one GPU, read in the worker."""

from typing import Any

import pynvml

from gpunode.vendors.nvidia.nvml.report import WHOLE_GPU, NvmlProcess
from gpunode.vendors.nvidia.worker.calls import Calls

# The newest form of each call first. MPS's clients are in no list but their own.
LISTS = (
    (
        pynvml.nvmlDeviceGetComputeRunningProcesses_v3,
        pynvml.nvmlDeviceGetComputeRunningProcesses_v2,
    ),
    (
        pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
        pynvml.nvmlDeviceGetGraphicsRunningProcesses_v2,
    ),
    (
        pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v3,
        pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v2,
    ),
)


def read_processes(handle: Any) -> tuple[NvmlProcess, ...]:
    optional, found = Calls(), {}
    for newer, older in LISTS:
        listed = optional(newer, handle)
        for each in (optional(older, handle) or ()) if listed is None else listed:
            instance = None if each.gpuInstanceId == WHOLE_GPU else each.gpuInstanceId
            found[each.pid, instance] = NvmlProcess(each.pid, each.usedGpuMemory, instance)
    return tuple(found.values())
