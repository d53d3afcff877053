"""The allocations that kubelet has made through device plugins, ours or any other."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gpunode.host.pods import names_by_uid, running_pod_uids
from gpunode.kubelet import PLUGIN_DIRECTORY, saved_allocations
from gpunode.kubelet.checkpoint import Checkpoint
from gpunode.kubelet.merging import Key, Sources, key_of, merge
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
class _Grant:
    """An Allocate response of ours."""

    time: float
    checkpoint: FileIdentity


@dataclass(frozen=True, eq=False)
class _Listing:
    """An answer of the pod-resources API."""

    allocations: dict[Key, Allocation]
    checkpoint: FileIdentity


class DeviceManagerProvider:
    """Provides the AllocationTracker with the allocations of kubelet's device manager."""

    def __init__(self, root: Root, clock: Clock, client: PodResourcesClient) -> None:
        self._root = root
        self._clock = clock
        self._client = client
        self._checkpoint = Checkpoint(root)
        self._saved = saved = saved_allocations.load(root)
        self._kubelet_run = saved.kubelet_run
        self._known = {key_of(each): each for each in saved.allocations}
        self._ended = set(saved.ended_pod_uids)
        # What an earlier run of kubelet had, and the present one has not been seen to have.
        self._inherited: set[Key] = set()
        self._grants: dict[Key, _Grant] = {}
        self._listing: _Listing | None = None
        # Whether this run of kubelet answered the last question. None if there has been none.
        self._is_answering: bool | None = None
        # Whether that answer left out a running pod, while there was no checkpoint to add to it.
        self._is_answer_partial = False
        self._is_merged = False
        self._view = AllocationView()
        # Every pod of the node, as namespace/name. None if the last question had no answer.
        self.pods: frozenset[str] | None = None

    def record_allocation(
        self, resource: str, device_ids: Sequence[str], response: ContainerEdits
    ) -> None:
        """Records an Allocate response that we have just given."""
        now, checkpoint = self._clock.now(), self._checkpoint.identity
        for group in group_by_hardware_id(device_ids):
            key = resource, group
            self._grants[key] = _Grant(now, checkpoint)
            self._known[key] = Allocation(resource, group, response=response)
            if self._listing:
                self._listing.allocations.pop(key, None)
        self._client.forget_pods()
        self._is_merged = False

    def read(self) -> AllocationView:
        """Returns the allocations, after a look at kubelet's files. It never waits for kubelet."""
        self._notice_restart()
        identity_before, entries_before = self._checkpoint.identity, self._checkpoint.allocations
        self._checkpoint.reload()
        if self._checkpoint.allocations is not entries_before:
            self._client.forget_pods()
        if self._checkpoint.identity != identity_before:
            self._is_merged = False
        self._expire_grants()
        if not self._is_merged or self._checkpoint.allocations is not entries_before:
            self._merge()
            self._view = replace(self._view, allocations=tuple(self._known.values()))
        if (certainty := self._certainty()) is not self._view.certainty:
            self._view = replace(self._view, certainty=certainty)
        return self._view

    async def refresh(self) -> bool:
        """Asks the pod-resources API, and returns whether it answered."""
        await self._client.locate()
        self.read()
        run, before, checkpoint = self._kubelet_run, dict(self._known), self._checkpoint.identity
        grants, entries = dict(self._grants), self._checkpoint.allocations
        pods = await self._client.list_pods()
        uids = await self._find_uids(pods or {}, [*before.values()] if entries is None else entries)
        is_partial = pods is not None and entries is None and await self._omits_running_pod(pods)
        if any(each.state is AllocationState.LOST for each in before.values()):
            running = await in_thread(partial(running_pod_uids, self._root))
            self._known = {
                key: each
                for key, each in self._known.items()
                if each.state is not AllocationState.LOST or each.pod_uid in running
            }
        self._is_merged = False
        self._notice_restart()
        if run != self._kubelet_run:
            pods = None  # Either run may have answered, and the new one's list starts empty.
        else:
            self._is_answering, self._is_answer_partial = pods is not None, is_partial
        self.pods = None if pods is None else frozenset(pods)
        if pods is not None:
            listed = {
                key_of(each): replace(each, pod_uid=uids.get(key_of(each), ""))
                for own in pods.values()
                for each in own
            }
            gone = (each for key, each in before.items() if each.is_listed and key not in listed)
            self._ended |= {each.pod_uid for each in gone if each.pod_uid}
            newer = {key for key, each in self._grants.items() if each is not grants.get(key)}
            listed = {key: each for key, each in listed.items() if key not in newer}
            self._grants = {key: each for key, each in self._grants.items() if key not in listed}
            self._listing = _Listing(listed, checkpoint)
        return pods is not None

    def save(self) -> None:
        """Saves what has changed. Only the agent calls this."""
        saved = SavedAllocations(self._kubelet_run, [*self._known.values()], sorted(self._ended))
        if saved != self._saved and (saved.allocations or self._saved.allocations or self._ended):
            try:
                saved_allocations.save(self._root, saved)
                self._saved = saved
            except OSError as error:
                log.debug("the allocations cannot be saved: %s", describe(error))

    async def _find_uids(self, pods: Pods, entries: Sequence[Allocation]) -> dict[Key, str]:
        """Returns the UID of each listed allocation's pod, where it can be told. The API has none.

        The checkpoint's entries from before the question have it, unless they are out of date.
        A log directory has it too, but may be that of an earlier pod of the same name.
        """
        uids = {key_of(each): each.pod_uid for each in entries}
        listed = {key_of(each): each.pod for own in pods.values() for each in own}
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

        A kubelet that starts answers before it has heard of its pods: first with none, and then
        with only the static ones.
        """
        running = await in_thread(partial(running_pod_uids, self._root))
        if not pods:
            return bool(running)
        names = names_by_uid(self._root)
        return any(names[uid] not in pods for uid in running & names.keys())

    def _is_just_recorded(self, key: Key) -> bool:
        return key in self._grants and self._grants[key].checkpoint != self._checkpoint.identity

    def _notice_restart(self) -> None:
        """A kubelet that starts makes both of its sockets anew, one after the other."""
        sockets = self._client.socket, self._root.path(f"{PLUGIN_DIRECTORY}/{KUBELET_SOCKET}")
        if (run := repr([identity(path) for path in sockets])) == self._kubelet_run:
            return
        self._kubelet_run, self._listing, self._is_answering = run, None, None
        self._known = {
            key: each
            if each.state is AllocationState.LOST
            else replace(each, state=AllocationState.UNCONFIRMED, is_listed=False)
            for key, each in self._known.items()
        }
        self._inherited = set(self._known)
        self._is_merged = False

    def _expire_grants(self) -> None:
        """A checkpoint that kubelet has not managed to write since proves nothing against one."""
        since, checkpoint = self._clock.now() - IN_FLIGHT_SECONDS, self._checkpoint.identity
        for key, grant in list(self._grants.items()):
            if grant.time < since and (not checkpoint or checkpoint != grant.checkpoint):
                del self._grants[key]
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
        sources = Sources(
            checkpoint=checkpoint and [e for e in checkpoint if e.pod_uid not in self._ended],
            listed=self._listing.allocations if self._listing and listed else None,
            in_flight=self._grants.keys(),
            unwritten={
                k for k, g in self._grants.items() if g.checkpoint == self._checkpoint.identity
            },
        )
        known = {key: each for key, each in self._known.items() if each.pod_uid not in self._ended}
        merged = merge(known, sources)
        self._mark_lost(known, merged)
        self._known, self._is_merged = merged, True
        self._ended &= {each.pod_uid for each in checkpoint or ()}

    def _mark_lost(self, known: Mapping[Key, Allocation], merged: dict[Key, Allocation]) -> None:
        """Adds the allocations of running pods that kubelet has forgotten in a restart."""
        # Until this run of kubelet says something, the metrics keep the pods that they had.
        has_spoken = self._checkpoint.allocations is not None or self._listing is not None
        inherited, self._inherited = self._inherited, set() if has_spoken else self._inherited
        reported = [each for each in merged.values() if each.is_checkpointed or each.is_listed]
        same = {(key_of(each), each.pod_uid) for each in reported}
        # Kubelet also gives a container new devices, if it restarts with none on record.
        on_record = {(each.pod_uid, each.container, each.resource) for each in reported}
        forgotten = {
            key: each
            for key, each in known.items()
            if (key in inherited or each.state is AllocationState.LOST) and each.pod_uid
            if (key, each.pod_uid) not in same
            if (each.pod_uid, each.container, each.resource) not in on_record
        }
        running = running_pod_uids(self._root) if inherited & forgotten.keys() else None
        for key, each in forgotten.items():
            if key in merged and merged[key].is_listed:
                continue  # Another pod has the device as well, and nothing can be done about that.
            if running is None or each.pod_uid in running:
                merged[key] = replace(each, state=AllocationState.LOST, is_checkpointed=False)
            elif has_spoken and key in merged and not merged[key].is_checkpointed:
                del merged[key]
