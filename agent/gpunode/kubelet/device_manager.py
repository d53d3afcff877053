"""The allocations that kubelet has made through device plugins, whether gpunode or another."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gpunode.host.pods import names_by_uid, running_pod_uids
from gpunode.kubelet import PLUGIN_DIRECTORY, saved_allocations
from gpunode.kubelet.checkpoint import Checkpoint
from gpunode.kubelet.merging import AllocationSources, Key, key_of, merge
from gpunode.kubelet.pod_resources import PodResourcesClient, Pods
from gpunode.kubelet.saved_allocations import SavedAllocations
from gpunode.kubelet.sockets import KUBELET_SOCKET, FileIdentity, identity
from gpunode.model import (
    Allocation,
    AllocationState,
    AllocationView,
    Certainty,
    ContainerEdits,
    group_by_hardware_id,
)
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.root import Root
from gpunode.util.tasks import in_thread

log = logging.getLogger(__name__)

# Kubelet records an allocation within this time of our response.
IN_FLIGHT_SECONDS = 10


@dataclass(frozen=True)
class _InFlight:
    """An Allocate response of ours that kubelet may not have recorded yet."""

    time: float
    # The identity of the checkpoint file at that time.
    checkpoint: FileIdentity


@dataclass(frozen=True, eq=False)
class _Listing:
    """An answer of the pod-resources API, and the identity of the checkpoint file at that time."""

    allocations: dict[Key, Allocation]
    checkpoint: FileIdentity
    pod_uids: frozenset[str]


class DeviceManagerProvider:
    """Provides the AllocationTracker with the allocations of kubelet's device manager."""

    def __init__(self, root: Root, clock: Clock, client: PodResourcesClient) -> None:
        self._root = root
        self._clock = clock
        self._client = client
        self._checkpoint = Checkpoint(root)
        self._saved = saved = saved_allocations.load(root)
        self._kubelet_run = saved.kubelet_run
        self._known = {key_of(allocation): allocation for allocation in saved.allocations}
        self._ended = set(saved.ended_pod_uids)
        # The allocations of an earlier run of kubelet that this run has not been seen to have.
        self._inherited: set[Key] = set()
        self._in_flight: dict[Key, _InFlight] = {}
        self._listing: _Listing | None = None
        # Whether this run of kubelet answered the last query. None if there has been no query.
        self._is_answering: bool | None = None
        # Whether that answer left out a running pod, while there was no checkpoint to complete it.
        self._is_answer_partial = False
        self._is_merged = False
        self._view = AllocationView()
        # Every pod of the node, as namespace/name. None if the last query had no answer.
        self.pods: frozenset[str] | None = None

    def record_allocation(
        self, resource: str, device_ids: Sequence[str], response: ContainerEdits
    ) -> None:
        """Records an Allocate response that we have just given."""
        now, checkpoint = self._clock.now(), self._checkpoint.identity
        for group in group_by_hardware_id(device_ids):
            key = resource, group
            self._in_flight[key] = _InFlight(now, checkpoint)
            self._known[key] = Allocation(resource, group, response=response)
            if self._listing:
                self._listing.allocations.pop(key, None)
        self._client.forget_pods()
        self._is_merged = False

    def read(self) -> AllocationView:
        """Returns the allocations after checking kubelet's files. It never waits for kubelet."""
        self._detect_restart()
        identity_before, entries_before = self._checkpoint.identity, self._checkpoint.allocations
        self._checkpoint.reload()
        if self._checkpoint.allocations is not entries_before:
            self._client.forget_pods()
        if self._checkpoint.identity != identity_before:
            self._is_merged = False
        self._expire_in_flight()
        if not self._is_merged or self._checkpoint.allocations is not entries_before:
            self._merge()
            self._view = replace(self._view, allocations=tuple(self._known.values()))
        if (certainty := self._certainty()) is not self._view.certainty:
            self._view = replace(self._view, certainty=certainty)
        return self._view

    async def refresh(self) -> bool:
        """Queries the pod-resources API, and returns whether it answered."""
        await self._client.locate()
        self.read()
        run, before, checkpoint = self._kubelet_run, dict(self._known), self._checkpoint.identity
        in_flight, entries = dict(self._in_flight), self._checkpoint.allocations
        pods = await self._client.list_pods()
        uids = await self._find_uids(pods or {}, [*before.values()] if entries is None else entries)
        is_partial = pods is not None and entries is None and await self._omits_running_pod(pods)
        if any(allocation.state is AllocationState.LOST for allocation in before.values()):
            running = await in_thread(partial(running_pod_uids, self._root))
            self._known = {
                key: allocation
                for key, allocation in self._known.items()
                if allocation.state is not AllocationState.LOST or allocation.pod_uid in running
            }
        self._is_merged = False
        self._detect_restart()
        if run != self._kubelet_run:
            pods = None  # Either run may have answered, and the new one's list starts empty.
        else:
            self._is_answering, self._is_answer_partial = pods is not None, is_partial
        self.pods = None if pods is None else frozenset(pods)
        if pods is not None:
            listed = {
                key_of(allocation): replace(allocation, pod_uid=uids.get(key_of(allocation), ""))
                for of_pod in pods.values()
                for allocation in of_pod
            }
            gone = (
                allocation
                for key, allocation in before.items()
                if allocation.is_listed and key not in listed
            )
            self._ended |= {allocation.pod_uid for allocation in gone if allocation.pod_uid}
            # A response that we gave during the query is newer than what the answer says.
            newer = {
                key
                for key, response in self._in_flight.items()
                if response is not in_flight.get(key)
            }
            listed = {key: allocation for key, allocation in listed.items() if key not in newer}
            self._in_flight = {
                key: response for key, response in self._in_flight.items() if key not in listed
            }
            names = names_by_uid(self._root) if entries else {}
            pod_uids = frozenset(uid for uid, name in names.items() if name in pods)
            self._listing = _Listing(listed, checkpoint, pod_uids)
        return pods is not None

    def save(self) -> None:
        """Saves the allocations to /run, if they have changed. Only the agent calls this."""
        saved = SavedAllocations(self._kubelet_run, [*self._known.values()], sorted(self._ended))
        if saved != self._saved and (saved.allocations or self._saved.allocations or self._ended):
            try:
                saved_allocations.save(self._root, saved)
                self._saved = saved
            except OSError as error:
                log.debug("the allocations cannot be saved: %s", describe(error))

    async def _find_uids(self, pods: Pods, entries: Sequence[Allocation]) -> dict[Key, str]:
        """Returns the UID of each listed allocation's pod, where it can be found.

        The pod-resources API gives no UIDs. The checkpoint's `entries` from before the query have
        them, unless they are out of date. The name of a pod's log directory has one too, but may be
        that of an earlier pod with the same name, so it counts only if that pod is running.
        """
        uids = {key_of(allocation): allocation.pod_uid for allocation in entries}
        listed = {
            key_of(allocation): allocation.pod for of_pod in pods.values() for allocation in of_pod
        }
        logged = {name: uid for uid, name in names_by_uid(self._root).items()} if listed else {}
        differing = {
            key: logged[name]
            for key, name in listed.items()
            if name in logged and logged[name] != uids.get(key) and not self._is_just_recorded(key)
        }
        running = await in_thread(partial(running_pod_uids, self._root)) if differing else set()
        return uids | {key: uid for key, uid in differing.items() if uid in running}

    async def _omits_running_pod(self, pods: Pods) -> bool:
        """Returns whether a pod has a process on this host and is not in the API's answer.

        A kubelet that is starting answers before it has received its pods: first with none, and
        then with only the static pods.
        """
        running = await in_thread(partial(running_pod_uids, self._root))
        if not pods:
            return bool(running)
        names = names_by_uid(self._root)
        return any(names[uid] not in pods for uid in running & names.keys())

    def _is_just_recorded(self, key: Key) -> bool:
        """Returns whether kubelet has written its checkpoint since our response for this key."""
        return (
            key in self._in_flight and self._in_flight[key].checkpoint != self._checkpoint.identity
        )

    def _detect_restart(self) -> None:
        """Marks the allocations as unconfirmed if kubelet has restarted.

        A kubelet that starts creates both of its sockets again, one after the other.
        """
        sockets = self._client.socket, self._root.path(f"{PLUGIN_DIRECTORY}/{KUBELET_SOCKET}")
        if (run := repr([identity(path) for path in sockets])) == self._kubelet_run:
            return
        self._kubelet_run, self._listing, self._is_answering = run, None, None
        self._known = {
            key: allocation
            if allocation.state is AllocationState.LOST
            else replace(allocation, state=AllocationState.UNCONFIRMED, is_listed=False)
            for key, allocation in self._known.items()
        }
        self._inherited = set(self._known)
        self._is_merged = False

    def _expire_in_flight(self) -> None:
        """Forgets each old response of ours, unless the checkpoint is unchanged since we gave it.

        A checkpoint that kubelet has not managed to write is no proof that the allocation has
        ended.
        """
        since, checkpoint = self._clock.now() - IN_FLIGHT_SECONDS, self._checkpoint.identity
        for key, response in list(self._in_flight.items()):
            if response.time < since and (not checkpoint or checkpoint != response.checkpoint):
                del self._in_flight[key]
                self._is_merged = False

    def _certainty(self) -> Certainty:
        has_whole_answer = self._is_answering and not self._is_answer_partial
        if has_whole_answer or self._checkpoint.allocations is not None:
            return Certainty.COMPLETE
        is_unasked = self._is_answering is None
        if identity(self._client.socket) and (is_unasked or self._client.was_listening):
            return Certainty.UNKNOWN
        # Kubelet is not running, and will start with no allocations.
        return Certainty.OUTDATED if self._checkpoint.identity else Certainty.COMPLETE

    def _merge(self) -> None:
        checkpoint = self._checkpoint.allocations
        # The API's last answer counts, unless the API has gone silent and the checkpoint is newer.
        listed = self._listing and (
            self._is_answering
            or checkpoint is None
            or self._checkpoint.identity == self._listing.checkpoint
        )
        sources = AllocationSources(
            checkpoint=checkpoint
            and [entry for entry in checkpoint if entry.pod_uid not in self._ended],
            listed=self._listing.allocations if self._listing and listed else None,
            listed_uids=self._listing.pod_uids if self._listing and listed else (),
            in_flight=self._in_flight.keys(),
            unwritten={
                key
                for key, response in self._in_flight.items()
                if response.checkpoint == self._checkpoint.identity
            },
        )
        known = {
            key: allocation
            for key, allocation in self._known.items()
            if allocation.pod_uid not in self._ended
        }
        merged = merge(known, sources)
        self._mark_lost(known, merged)
        self._known, self._is_merged = merged, True
        self._ended &= {allocation.pod_uid for allocation in checkpoint or ()}

    def _mark_lost(self, known: Mapping[Key, Allocation], merged: dict[Key, Allocation]) -> None:
        """Adds the allocations of running pods that kubelet has forgotten in a restart."""
        # Until this run of kubelet reports something, the metrics keep the pods that they had.
        has_reported = self._checkpoint.allocations is not None or self._listing is not None
        inherited, self._inherited = self._inherited, set() if has_reported else self._inherited
        reported = [
            allocation
            for allocation in merged.values()
            if allocation.is_checkpointed or allocation.is_listed
        ]
        same = {(key_of(allocation), allocation.pod_uid) for allocation in reported}
        # Kubelet allocates new devices to a container that restarts with none on record. The
        # container's old allocation has then ended, and is not lost.
        on_record = {
            (allocation.pod_uid, allocation.container, allocation.resource)
            for allocation in reported
        }
        forgotten = {
            key: allocation
            for key, allocation in known.items()
            if (key in inherited or allocation.state is AllocationState.LOST) and allocation.pod_uid
            if (key, allocation.pod_uid) not in same
            if (allocation.pod_uid, allocation.container, allocation.resource) not in on_record
        }
        running = running_pod_uids(self._root) if inherited & forgotten.keys() else None
        for key, allocation in forgotten.items():
            if key in merged and merged[key].is_listed:
                continue  # Another pod has the device as well, and nothing can be done about that.
            if running is None or allocation.pod_uid in running:
                merged[key] = replace(allocation, state=AllocationState.LOST, is_checkpointed=False)
            elif has_reported and key in merged and not merged[key].is_checkpointed:
                del merged[key]
