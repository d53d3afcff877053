"""Gathers what `gpunode who` joins, and gives the JSON that it prints. It asks no API server."""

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
from gpunode.support.usage import Owner, Usage, claims
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root
from gpunode.util.tasks import in_thread
from gpunode.vendors.interface import Vendor

NO_KUBELET = "kubelet does not answer, so its checkpoint stands in, which may list ended pods"
PAUSED = "the driver is not asked during a pause, so only open device files are shown"


class Survey:
    def __init__(self, root: Root, clock: Clock, timeout: float) -> None:
        self._root = root
        self._clock = clock
        self._timeout = timeout
        self._gaps: list[str] = []

    async def take(self, vendors: Sequence[Vendor], status: Mapping[str, Any]) -> dict[str, Any]:
        """`status` is the agent's, which knows the GPUs even while their driver does not."""
        gpus, uses = [], []
        for vendor in vendors:
            name = vendor.name
            if own := [_gpu_of(each) for each in status["gpus"] if each["vendor"] == name]:
                gpus += own
                uses += await self._uses(vendor, own, is_paused=bool(status["maintenance"]))
        allocations, owner_of = await self._pods()
        owners = {use.pid: owner_of(Process(self._root, use.pid)) for use in uses}
        context = [use for use in uses if use.is_service and not owners[use.pid].is_pod]
        found = list(claims(gpus, allocations, [use for use in uses if use not in context], owners))
        vendors_by_id = {each["id"]: each["vendor"] for each in status["gpus"]}
        return {
            "gpus": [
                {
                    "id": gpu.id,
                    "index": gpu.index,
                    "vendor": vendors_by_id[gpu.id],
                    "utilization_percent": gpu.readings.utilization_percent,
                    "claims": [self._describe(each) for each in found if each.gpu is gpu],
                    "services": [self._process(use) for use in context if use.gpu_id == gpu.id],
                }
                for gpu in gpus
            ],
            "gaps": self._gaps,
        }

    async def _uses(self, vendor: Vendor, gpus: Sequence[Gpu], is_paused: bool) -> list[GpuProcess]:
        async def from_files() -> list[GpuProcess]:
            scan = in_thread(lambda: list(vendor.processes.uses(gpus)))
            return await self._clock.within(self._timeout, scan)

        async def from_driver() -> list[GpuProcess]:
            if is_paused:
                raise GpunodeError(PAUSED)
            contexts = vendor.processes.contexts
            return list(await contexts(self._clock, self._timeout)) if contexts else []

        # The files first, or our own question would be among their holders.
        uses = [*await self._tolerantly(from_files), *await self._tolerantly(from_driver)]
        working = {(use.pid, use.gpu_id) for use in uses if use.has_context}
        # An open file of the whole GPU says nothing more of a process that has a context.
        kept = (
            u
            for u in uses
            if u.has_context or u.instance is not None or (u.pid, u.gpu_id) not in working
        )
        return sorted(set(kept), key=lambda use: (use.pid, use.instance or 0))

    async def _tolerantly(
        self, read: Callable[[], Awaitable[list[GpuProcess]]]
    ) -> list[GpuProcess]:
        try:
            return await read()
        except (GpunodeError, OSError) as error:
            self._gaps.append(describe(error))
            return []

    async def _pods(self) -> tuple[Sequence[Allocation], Callable[[Process], Owner]]:
        root, tracker = self._root, AllocationTracker(self._root, self._clock)
        allocations = (await tracker.in_use()).allocations
        if tracker.pods is None:
            self._gaps.append(NO_KUBELET)
        # Where kubelet keeps its logs elsewhere, the devices tie a UID to its name.
        logged = names_by_uid(root)
        names = {
            each.pod_uid: each.pod for each in allocations if each.pod_uid not in logged
        } | logged
        kubelet = find_kubelet(root)
        directories = root.names(f"{kubelet.root_directory}/pods") or []
        sandboxes = await self._ready_sandboxes(kubelet)
        return allocations, partial(_owner, names, tracker.pods, directories, sandboxes)

    async def _ready_sandboxes(self, kubelet: Kubelet) -> set[str] | None:
        """Returns the UIDs of the pods that run, or None if the runtime does not say."""
        try:
            runtime = find_runtime(self._root, kubelet, RuntimeOverrides.recall(self._root))
            if runtime is None:
                return None
            return await self._clock.within(
                self._timeout, cri.ready_pod_uids(self._root, runtime.socket)
            )
        except (GpunodeError, OSError):
            return None

    def _describe(self, claim: Usage) -> dict[str, Any]:
        owner, part = claim.owner, claim.part
        return {
            "state": claim.state,
            "slice": part and {"id": part.id, "index": part.index, "profile": part.profile},
            "pod": owner.name if owner.is_pod else None,
            "unit": None if owner.is_pod else owner.name,
            "containers": sorted({each.container for each in claim.allocations} - {""}),
            "resource": claim.allocations[0].resource if claim.allocations else None,
            "devices": len({each for own in claim.allocations for each in own.device_ids}),
            "processes": [self._process(use) for use in claim.uses],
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
    uid = pod_uid(process)
    if uid is None:
        return Owner(service_of(process) or "the host", is_pod=False)
    name = names.get(uid)
    # Before 1.34 kubelet also lists the pods that have ended, so the runtime's word comes first.
    if sandboxes is not None:
        return Owner(name or f"pod {uid}", is_pod=True, has_ended=uid not in sandboxes)
    if name is None or pods is None:
        return Owner(name or f"pod {uid}", is_pod=True, has_ended=uid not in uids)
    # A StatefulSet's next pod has the same name, and another UID.
    newest = [each for each, its_name in names.items() if its_name == name][-1]
    return Owner(name, is_pod=True, has_ended=name not in pods or uid != newest)


def _gpu_of(described: Mapping[str, Any]) -> Gpu:
    slices = (
        Partition(s["id"], s["index"], s["instance"], s["profile"]) for s in described["slices"]
    )
    return Gpu(
        described["id"],
        described["index"],
        described["pci_address"],
        device_nodes=tuple(described["device_nodes"]),
        topology=GpuTopology(slices=tuple(slices)),
        readings=Readings(utilization_percent=described["utilization_percent"]),
    )
