"""Who uses the GPUs, by KFD's list of processes and by open device files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpunode.host.processes import Process, named, processes
from gpunode.model import Gpu, GpuProcess
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.vendors.amd import kernel
from gpunode.vendors.amd.sysfs import Directory
from gpunode.vendors.amd.topology import KFD, read_topology

# As /proc has them, cut to 15 characters. The first two hold every card for the console.
SERVICES = ("systemd", "systemd-logind", "gpuagent", "amd-metrics-exp", "rdcd")


def uses(root: Root, gpus: Sequence[Gpu]) -> Iterator[GpuProcess]:
    places = [
        (address, position if len(own) > 1 else None, partition)
        for address, own in read_topology(root, [gpu.id for gpu in gpus]).partitions.items()
        for position, partition in enumerate(own)
    ]
    working = Directory(root, f"{KFD}/proc")
    for process in processes(root):
        files, of_process = set(process.open_files().values()), working / str(process.pid)
        has_kfd = bool(of_process.names())
        for address, instance, partition in places:
            # KFD has a file for every GPU that the process can see, used or not.
            size = of_process.number(f"vram_{partition.kfd_id}") if has_kfd else None
            if size or files.intersection(partition.device_nodes):
                is_service = process.name in SERVICES
                # Vulkan and video work through the render node alone.
                renders = not has_kfd and any(
                    "/renderD" in n for n in files & {*partition.device_nodes}
                )
                yield GpuProcess(
                    process.pid, address, instance, size or None, bool(size or renders), is_service
                )


def holders(root: Root) -> str | None:
    return named(_holding(root))


def jobs(root: Root) -> str | None:
    return named(each for each in _holding(root) if each.name not in SERVICES)


def _holding(root: Root) -> Iterator[Process]:
    addresses = [gpu.address for gpu in kernel.find_host_gpus(root)]
    partitions = [
        each for own in read_topology(root, addresses).partitions.values() for each in own
    ]
    nodes = {kernel.KFD_NODE, *(node for each in partitions for node in each.device_nodes)}
    for process in processes(root) if addresses else ():
        if nodes.intersection(process.open_files().values()):
            yield process


@dataclass(frozen=True)
class AmdProcesses:
    """The Processes interface for AMD's GPUs."""

    root: Root

    def holders(self) -> str | None:
        return holders(self.root)

    def jobs(self) -> str | None:
        return jobs(self.root)

    def uses(self, gpus: Sequence[Gpu]) -> Iterable[GpuProcess]:
        return uses(self.root, gpus)

    async def contexts(self, clock: Clock, timeout: float) -> Iterable[GpuProcess]:
        return ()  # KFD's files have shown them all.
