"""Finds the processes that use AMD's GPUs, from KFD's list and from open device nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpunode.host.processes import Process, describe_processes, processes
from gpunode.model import Gpu, GpuProcess
from gpunode.util.root import Root
from gpunode.vendors.amd import kernel
from gpunode.vendors.amd.sysfs import Directory
from gpunode.vendors.amd.topology import KFD, read_topology

# These are not jobs. The first two keep every card open for the console. /proc cuts a name to 15
# characters.
SERVICES = ("systemd", "systemd-logind", "gpuagent", "amd-metrics-exp", "rdcd")


@dataclass(frozen=True)
class AmdProcesses:
    """The Processes interface for AMD's GPUs."""

    root: Root
    # KFD's files show every process, so the driver need not be asked.
    contexts = None

    def describe_open_processes(self) -> str | None:
        return describe_processes(self._with_open_device())

    def describe_jobs(self) -> str | None:
        return describe_processes(
            process for process in self._with_open_device() if process.name not in SERVICES
        )

    def list_processes(self, gpus: Sequence[Gpu]) -> Iterator[GpuProcess]:
        topology = read_topology(self.root, [gpu.id for gpu in gpus])
        all_partitions = [
            (address, position if len(partitions) > 1 else None, partition)
            for address, partitions in topology.partitions.items()
            for position, partition in enumerate(partitions)
        ]
        for process in processes(self.root):
            files = set(process.open_files().values())
            kfd_entry = Directory(self.root, f"{KFD}/proc/{process.pid}")
            has_kfd = bool(kfd_entry.names())
            for address, instance, partition in all_partitions:
                # KFD has a file for every GPU that the process can see, whether it uses it or not.
                size = kfd_entry.number(f"vram_{partition.kfd_id}") if has_kfd else None
                open_nodes = files.intersection(partition.device_nodes)
                if size or open_nodes:
                    # Vulkan and video programs use the render node alone, without KFD.
                    renders = not has_kfd and any("/renderD" in node for node in open_nodes)
                    has_context, is_service = bool(size or renders), process.name in SERVICES
                    yield GpuProcess(
                        process.pid, address, instance, size or None, has_context, is_service
                    )

    def _with_open_device(self) -> Iterator[Process]:
        addresses = [gpu.address for gpu in kernel.find_host_gpus(self.root)]
        nodes = {kernel.KFD_NODE}
        for partitions in read_topology(self.root, addresses).partitions.values():
            nodes.update(node for partition in partitions for node in partition.device_nodes)
        for process in processes(self.root) if addresses else ():
            if nodes.intersection(process.open_files().values()):
                yield process
