"""Builds the report of `gpunode who` from the host alone, without asking the API server."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from gpunode.host.pods import names_by_uid, pod_uid, service_of
from gpunode.host.processes import Process
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.kubelet.discovery import Kubelet, find_kubelet
from gpunode.model import Allocation, Gpu, GpuProcess, GpuTopology, Partition, Readings
from gpunode.runtime import cri
from gpunode.runtime.discovery import RuntimeOverrides, find_runtime
from gpunode.support.usage import Owner, Usage, find_usages
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root
from gpunode.util.tasks import in_thread
from gpunode.vendors.interface import Vendor

NO_KUBELET = "kubelet does not answer, so its checkpoint is used, which may list ended pods"
PAUSED = "the driver is not asked during a pause, so only open device files are shown"


class Survey:
    """Finds who has been allocated each GPU and who uses it, and notes what it could not check."""

    def __init__(self, root: Root, clock: Clock, timeout: float) -> None:
        self._root = root
        self._clock = clock
        self._timeout = timeout
        self._gaps: list[str] = []

    async def take(self, vendors: Sequence[Vendor], status: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the report. `status` is the agent's, which lists even GPUs that do not answer."""
        gpus, uses = [], []
        for vendor in vendors:
            name = vendor.name
            if vendor_gpus := [_gpu_of(gpu) for gpu in status["gpus"] if gpu["vendor"] == name]:
                gpus += vendor_gpus
                uses += await self._uses(vendor, vendor_gpus, is_paused=bool(status["maintenance"]))
        allocations, owner_of = await self._pods()
        owners = {use.pid: owner_of(Process(self._root, use.pid)) for use in uses}
        services = [use for use in uses if use.is_service and not owners[use.pid].is_pod]
        usages = list(
            find_usages(gpus, allocations, [use for use in uses if use not in services], owners)
        )
        vendors_by_id = {gpu["id"]: gpu["vendor"] for gpu in status["gpus"]}
        return {
            "gpus": [
                {
                    "id": gpu.id,
                    "index": gpu.index,
                    "vendor": vendors_by_id[gpu.id],
                    "utilization_percent": gpu.readings.utilization_percent,
                    "claims": [self._describe(usage) for usage in usages if usage.gpu is gpu],
                    "services": [self._process(use) for use in services if use.gpu_id == gpu.id],
                }
                for gpu in gpus
            ],
            "gaps": self._gaps,
        }

    async def _uses(self, vendor: Vendor, gpus: Sequence[Gpu], is_paused: bool) -> list[GpuProcess]:
        async def from_files() -> list[GpuProcess]:
            scan = in_thread(lambda: list(vendor.processes.list_processes(gpus)))
            return await self._clock.within(self._timeout, scan)

        async def from_driver() -> list[GpuProcess]:
            if is_paused:
                raise GpunodeError(PAUSED)
            contexts = vendor.processes.contexts
            return list(await contexts(self._clock, self._timeout)) if contexts else []

        # The files are read first. Otherwise the worker that asks the driver would show up in them.
        uses = [*await self._or_note_gap(from_files), *await self._or_note_gap(from_driver)]
        working = {(use.pid, use.gpu_id) for use in uses if use.has_context}
        # If a process has a context on a GPU, its open file of the whole GPU adds nothing.
        kept = (
            use
            for use in uses
            if use.has_context or use.instance is not None or (use.pid, use.gpu_id) not in working
        )
        return sorted(set(kept), key=lambda use: (use.pid, use.instance or 0))

    async def _or_note_gap(
        self, read: Callable[[], Awaitable[list[GpuProcess]]]
    ) -> list[GpuProcess]:
        """Returns what `read` returns or, if it fails, records why and returns no process."""
        try:
            return await read()
        except (GpunodeError, OSError) as error:
            self._gaps.append(describe(error))
            return []

    async def _pods(self) -> tuple[Sequence[Allocation], Callable[[Process], Owner]]:
        """Returns the allocations, and a function that finds the owner of a process."""
        root, tracker = self._root, AllocationTracker(self._root, self._clock)
        allocations = (await tracker.in_use()).allocations
        if tracker.pods is None:
            self._gaps.append(NO_KUBELET)
        # Pod names come from the log directories or, if kubelet logs elsewhere, from the
        # allocations.
        logged = names_by_uid(root)
        names = {
            allocation.pod_uid: allocation.pod
            for allocation in allocations
            if allocation.pod_uid not in logged
        } | logged
        kubelet = find_kubelet(root)
        directories = root.names(f"{kubelet.root_directory}/pods") or []
        sandboxes = await self._ready_sandboxes(kubelet)
        return allocations, partial(_owner, names, tracker.pods, directories, sandboxes)

    async def _ready_sandboxes(self, kubelet: Kubelet) -> set[str] | None:
        """Returns the UIDs of the pods that run, or None if the runtime does not say."""
        try:
            runtime = find_runtime(self._root, kubelet, RuntimeOverrides.load(self._root))
            if runtime is None:
                return None
            return await self._clock.within(
                self._timeout, cri.ready_pod_uids(self._root, runtime.socket)
            )
        except (GpunodeError, OSError):
            return None

    def _describe(self, usage: Usage) -> dict[str, Any]:
        owner, partition = usage.owner, usage.partition
        return {
            "state": usage.state,
            "slice": partition
            and {"id": partition.id, "index": partition.index, "profile": partition.profile},
            "pod": owner.name if owner.is_pod else None,
            "unit": None if owner.is_pod else owner.name,
            "containers": sorted({allocation.container for allocation in usage.allocations} - {""}),
            "resource": usage.allocations[0].resource if usage.allocations else None,
            "devices": len({device for item in usage.allocations for device in item.device_ids}),
            "processes": [self._process(use) for use in usage.uses],
        }

    def _process(self, use: GpuProcess) -> dict[str, Any]:
        process = Process(self._root, use.pid)
        return {
            "pid": use.pid,
            "name": process.name,
            "uid": process.real_uid,
            "memory_bytes": use.memory_bytes,
            "has_context": use.has_context,
        }


def _owner(
    names: Mapping[str, str],
    pods: Collection[str] | None,
    uids: Collection[str],
    sandboxes: Collection[str] | None,
    process: Process,
) -> Owner:
    """Returns the owner of a process, and whether that owner is a pod that has ended.

    `names` maps pod UIDs to names, `pods` are the names that kubelet lists, `uids` are kubelet's
    pod directories, and `sandboxes` are the UIDs that the runtime runs. None means no answer.
    """
    uid = pod_uid(process)
    if uid is None:
        return Owner(service_of(process) or "the host", is_pod=False)
    name = names.get(uid)
    # Before 1.34, kubelet also lists pods that have ended, so the runtime's answer is preferred.
    if sandboxes is not None:
        return Owner(name or f"pod {uid}", is_pod=True, has_ended=uid not in sandboxes)
    if name is None or pods is None:
        return Owner(name or f"pod {uid}", is_pod=True, has_ended=uid not in uids)
    # A StatefulSet's next pod has the same name, and another UID.
    newest = [candidate for candidate, pod_name in names.items() if pod_name == name][-1]
    return Owner(name, is_pod=True, has_ended=name not in pods or uid != newest)


def _gpu_of(described: Mapping[str, Any]) -> Gpu:
    """Returns the GPU that an item of the agent's status describes."""
    slices = (
        Partition(item["id"], item["index"], item["instance"], item["profile"])
        for item in described["slices"]
    )
    return Gpu(
        described["id"],
        described["index"],
        described["pci_address"],
        device_nodes=tuple(described["device_nodes"]),
        topology=GpuTopology(slices=tuple(slices)),
        readings=Readings(utilization_percent=described["utilization_percent"]),
    )
