"""Lists the processes that have a context on one GPU."""

from typing import Any

import pynvml

from gpunode.vendors.nvidia.nvml.report import WHOLE_GPU, NvmlProcess
from gpunode.vendors.nvidia.worker.calls import OptionalCalls

# Each pair is the newer and the older version of one call. MPS clients appear only in the list of
# MPS processes.
LIST_CALLS = (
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
    optional, found = OptionalCalls(), {}
    for newer, older in LIST_CALLS:
        listed = optional(newer, handle)
        for process in (optional(older, handle) or ()) if listed is None else listed:
            instance = None if process.gpuInstanceId == WHOLE_GPU else process.gpuInstanceId
            found[process.pid, instance] = NvmlProcess(process.pid, process.usedGpuMemory, instance)
    return tuple(found.values())
