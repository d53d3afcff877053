"""Finds the processes that use NVIDIA's GPUs, which a driver change or a reboot would harm."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpunode.host.processes import Process, describe_processes, processes
from gpunode.host.systemd import exposed_to_reload
from gpunode.model import Gpu, GpuProcess
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.worker_client import WorkerError, WorkerProcess
from gpunode.vendors.nvidia import fabric_manager, kernel
from gpunode.vendors.nvidia.nvml.client import ask_worker
from gpunode.vendors.nvidia.nvml.report import NvmlRequest

# These daemons keep the GPUs open for as long as they run. /proc cuts a name to 15 characters.
NVIDIA_DAEMONS = (
    fabric_manager.PROCESS_NAME,
    "nv-hostengine",
    "nvidia-cuda-mps",
    "nvidia-gridd",
    "nvidia-imex",
    "nvidia-persiste",
    "nvidia-powerd",
)
# This matches the command line of our NVML worker. Any parent package is accepted, since the
# playbooks run this code beside an installed agent of any version, whose worker is not a job.
OWN_WORKER = re.compile(r"gpunode\.\w+\.nvidia\.worker\.session")


def jobs(root: Root) -> str | None:
    """Names the processes that have a GPU open, except NVIDIA's daemons and our worker."""
    return describe_processes(filter(_is_job, processes(root)))


def holders(root: Root) -> str | None:
    """Names every process that has a GPU open, since a daemon prevents a reset as a job does."""
    return describe_processes(filter(_has_device_open, processes(root)))


def reload_hazard(root: Root) -> str | None:
    """Names the containers that would lose their GPUs at a `systemctl daemon-reload`."""
    # Only the GPUs' own nodes count. A hook mounts others, such as nvidia-caps, without granting
    # access to them.
    nodes = [node for node in kernel.existing_nodes(root) if node[len("/dev/nvidia") :].isdecimal()]
    exposed = exposed_to_reload(root, nodes)
    return exposed and f"a reload of systemd would take the GPUs from the containers of {exposed}"


def _has_device_open(process: Process) -> bool:
    return any(path.startswith("/dev/nvidia") for path in process.open_files().values())


def _is_job(process: Process) -> bool:
    return _has_device_open(process) and not is_service(process)


def is_service(process: Process) -> bool:
    """Returns whether the process is one of NVIDIA's daemons or our NVML worker."""
    return process.name in NVIDIA_DAEMONS or bool(OWN_WORKER.search(process.read("cmdline")))


def _nodes_of(root: Root, gpu: Gpu) -> list[str]:
    """Returns the device node of a GPU that the agent cannot read, when its users matter most."""
    minor = kernel.gpu_information(root, gpu.pci_address or "").minor
    return [] if minor is None else [kernel.gpu_node(minor)]


@dataclass(frozen=True)
class NvidiaProcesses:
    """The Processes interface for NVIDIA's GPUs."""

    root: Root
    worker_command: Sequence[str]

    def describe_open_processes(self) -> str | None:
        return holders(self.root)

    def describe_jobs(self) -> str | None:
        return jobs(self.root)

    def list_processes(self, gpus: Sequence[Gpu]) -> Iterable[GpuProcess]:
        gpu_ids = {
            node: gpu.id for gpu in gpus for node in gpu.device_nodes or _nodes_of(self.root, gpu)
        }
        for process in processes(self.root):
            for node in gpu_ids.keys() & process.open_files().values():
                yield GpuProcess(process.pid, gpu_ids[node], is_service=is_service(process))

    async def contexts(self, clock: Clock, timeout: float) -> Iterable[GpuProcess]:
        try:
            async with WorkerProcess(self.worker_command, clock) as worker:
                report = await ask_worker(worker, timeout, NvmlRequest(list_processes=True))
        except WorkerError as error:
            raise GpunodeError(f"NVML does not list the processes: {error}") from None
        if report.failure:
            raise GpunodeError(f"NVML does not list the processes: {report.failure.message}")
        return [
            GpuProcess(
                process.pid,
                gpu.identity.uuid,
                process.instance,
                process.memory_bytes,
                True,
                is_service(Process(self.root, process.pid)),
            )
            for gpu in report.gpus
            if gpu.identity
            for process in gpu.processes
        ]
