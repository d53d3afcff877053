"""Keeps a restart of kubelet from failing a running pod whose device is Unhealthy.

A kubelet that has restarted admits every pod again. It fails a running pod if a device of a
container that is not running, such as a finished init container, is Unhealthy. So until kubelet
has admitted such a pod, the pod's own device IDs are listed as Healthy. That gives them to no new
pod. Kubelet counts them as allocated for as long as it has the pod, and Allocate still refuses a
device that has a fault.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from gpunode.host.pods import running_pod_uids
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import Allocation, AllocationState, AllocationView, Resource
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.tasks import in_thread
from gpunode.util.watchable import Watchable

# Kubelet's pod-resources API lists a pod a moment before kubelet admits it.
ADMISSION_SECONDS = 3
CHECK_INTERVAL = 1
RESEND_INTERVAL = 3


class Readmissions:
    """Knows which running pods kubelet has yet to admit again."""

    def __init__(self, root: Root, allocations: AllocationTracker, clock: Clock) -> None:
        self._root = root
        self._allocations = allocations
        self._clock = clock
        # By pod UID: when kubelet was first seen to have the pod, or None if it has not been yet.
        self._listed_at: dict[str, float | None] = {}
        # By pod UID: whether it has a process. Only pods with an Unhealthy device are looked up.
        self._is_running: dict[str, bool] = {}
        self._is_active = Watchable(False)

    def mark(self, resources: Mapping[str, Resource], view: AllocationView) -> dict[str, Resource]:
        """Returns the resources with their `readmission_ids`."""
        self._update_pods(view)
        at_risk = [
            allocation
            for allocation in view.allocations
            if allocation.is_checkpointed and allocation.pod_uid in self._listed_at
            if _is_unhealthy(resources, allocation)
        ]
        if unknown := {allocation.pod_uid for allocation in at_risk} - self._is_running.keys():
            running = running_pod_uids(self._root)
            self._is_running |= {uid: uid in running for uid in unknown}
        # A pod with no process, as after a reboot, should not start on an Unhealthy device.
        kept = [allocation for allocation in at_risk if self._is_running[allocation.pod_uid]]
        if bool(kept) != self._is_active.value:
            self._is_active.set(bool(kept))
        marked = dict(resources)
        for allocation in kept:
            resource = marked[allocation.resource]
            device_ids = resource.readmission_ids.union(allocation.device_ids)
            marked[allocation.resource] = replace(resource, readmission_ids=device_ids)
        return marked

    async def run(self, rebuild: Callable[[], None]) -> None:
        """Makes the IDs Unhealthy again as soon as their pods have been admitted or have ended."""
        while True:
            await self._is_active.until(bool)
            await self._clock.sleep(CHECK_INTERVAL)
            running = await in_thread(partial(running_pod_uids, self._root))
            self._is_running = {
                uid: was_running and uid in running for uid, was_running in self._is_running.items()
            }
            rebuild()
            await self._allocations.refresh()
            # A pod that was deleted while kubelet was down is never listed, and may keep a stuck
            # process. Only kubelet's next checkpoint shows that its devices have been freed.
            self._allocations.request_checkpoint(RESEND_INTERVAL)

    def _update_pods(self, view: AllocationView) -> None:
        now = self._clock.now()
        listed_at = {uid: now if at is None else at for uid, at in self._listed_at.items()}
        self._listed_at = {uid: at for uid, at in listed_at.items() if now - at < ADMISSION_SECONDS}
        for allocation in view.allocations:
            if allocation.state is AllocationState.UNCONFIRMED and allocation.pod_uid:
                self._listed_at[allocation.pod_uid] = None
        self._is_running = {
            uid: is_running
            for uid, is_running in self._is_running.items()
            if uid in self._listed_at
        }


def _is_unhealthy(resources: Mapping[str, Resource], allocation: Allocation) -> bool:
    resource = resources.get(allocation.resource)
    return resource is not None and any(
        device.fault and device.id == allocation.hardware_id for device in resource.devices
    )
