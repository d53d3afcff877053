"""The allocations that kubelet has made through device plugins, ours or any other.

No single source has them all:

- The checkpoint keeps pods that have ended, and may be missing or, on a full disk, out of date.
- The pod-resources API leaves out init containers, and is empty while kubelet starts.
- Our own Allocate responses come a moment before either.

So an allocation is added when any source has it, and removed only when one shows that it is over.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gpunode.base.clock import Clock
from gpunode.base.errors import describe
from gpunode.base.root import Root
from gpunode.base.tasks import in_thread
from gpunode.host.pods import names_by_uid, running_pod_uids
from gpunode.kubelet import PLUGIN_DIRECTORY, saved_allocations
from gpunode.kubelet.checkpoint import Checkpoint
from gpunode.kubelet.pod_resources import PodResourcesClient
from gpunode.kubelet.saved_allocations import SavedAllocations
from gpunode.kubelet.sockets import KUBELET_SOCKET, FileIdentity, identity
from gpunode.model import Allocation, AllocationState, AllocationView, Certainty, Edits

log = logging.getLogger(__name__)

# Kubelet records an allocation within this time of our response.
IN_FLIGHT_SECONDS = 10

# A resource and a device ID.
Key = tuple[str, str]


@dataclass(frozen=True)
class _Grant:
    """An Allocate response of ours."""

    allocation: Allocation
    time: float
    checkpoint: FileIdentity


@dataclass(frozen=True, eq=False)
class _Listing:
    """An answer of the pod-resources API."""

    allocations: dict[Key, Allocation]
    # As they were just before the question. The API itself gives no UIDs.
    pod_uids: Mapping[Key, str]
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
        self._known = {_key(each): each for each in saved.allocations}
        self._ended = set(saved.ended_pod_uids)
        # What an earlier run of kubelet had, and the present one has not been seen to have.
        self._inherited: set[Key] = set()
        self._grants: dict[Key, _Grant] = {}
        self._listing: _Listing | None = None
        # Whether this run of kubelet answered the last question. None if there has been none.
        self._is_answering: bool | None = None
        self._merged_checkpoint: object = None
        self._is_merged = False
        self._view = AllocationView()
        # Every pod of the node, as namespace/name. None if the last question had no answer.
        self.pods: frozenset[str] | None = None

    def note_grant(self, resource: str, device_ids: Sequence[str], response: Edits) -> None:
        """Records an Allocate response that we have just given."""
        now, checkpoint = self._clock.now(), self._checkpoint.identity
        for device_id in device_ids:
            allocation = Allocation(resource, device_id, response=response)
            self._grants[resource, device_id] = _Grant(allocation, now, checkpoint)
            self._known[resource, device_id] = allocation
            if self._listing:
                self._listing.allocations.pop((resource, device_id), None)
        self._is_merged = False

    def read(self) -> AllocationView:
        """Returns the allocations, after a look at kubelet's files. It never waits for kubelet."""
        self._notice_restart()
        self._checkpoint.reload()
        self._expire_grants()
        if not self._is_merged or self._checkpoint.allocations is not self._merged_checkpoint:
            self._known = self._merge()
            self._is_merged, self._merged_checkpoint = True, self._checkpoint.allocations
            self._view = replace(self._view, allocations=tuple(self._known.values()))
        if (certainty := self._certainty()) is not self._view.certainty:
            self._view = replace(self._view, certainty=certainty)
        return self._view

    async def refresh(self) -> bool:
        """Asks the pod-resources API, and returns whether it answered."""
        await self._client.locate()
        self.read()
        run, before, checkpoint = self._kubelet_run, dict(self._known), self._checkpoint.identity
        grants = dict(self._grants)
        pods = await self._client.list_pods()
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
            self._is_answering = pods is not None
        self.pods = None if pods is None else frozenset(pods)
        if pods is not None:
            listed = {_key(each): each for own in pods.values() for each in own}
            gone = (each for key, each in before.items() if each.is_listed and key not in listed)
            self._ended |= {each.pod_uid for each in gone if each.pod_uid}
            newer = {key for key, each in self._grants.items() if each is not grants.get(key)}
            listed = {key: each for key, each in listed.items() if key not in newer}
            self._grants = {key: each for key, each in self._grants.items() if key not in listed}
            uids = {key: each.pod_uid for key, each in before.items() if each.pod_uid}
            self._listing = _Listing(listed, uids, checkpoint)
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
        if self._is_answering or self._checkpoint.allocations is not None:
            return Certainty.COMPLETE
        is_unasked = self._is_answering is None
        if identity(self._client.socket) and (is_unasked or self._client.was_listening):
            return Certainty.UNKNOWN
        # Kubelet is not running, and will start with no allocations.
        return Certainty.OUTDATED if self._checkpoint.identity else Certainty.COMPLETE

    def _merge(self) -> dict[Key, Allocation]:
        listed = self._listed()
        merged = dict(self._from_checkpoint(listed))
        for key, each in listed.items():
            if key not in merged:
                before = self._known.get(key)
                if before and before.pod in ("", each.pod) and before.pod_uid not in self._ended:
                    each = replace(each, pod_uid=before.pod_uid, response=before.response)
                merged[key] = each
        self._inherited -= merged.keys()
        merged |= self._unreported(
            {k: v for k, v in self._known.items() if k not in merged}, merged
        )
        self._ended &= {each.pod_uid for each in self._checkpoint.allocations or ()}

        # An init container's devices belong to the same pod as the ones that the API lists.
        names = {each.pod_uid: each.pod for each in merged.values() if each.is_listed}
        return {
            key: replace(each, pod=names[each.pod_uid], state=AllocationState.ADMITTED)
            if each.is_checkpointed and not each.is_listed and each.pod_uid in names
            else each
            for key, each in merged.items()
        }

    def _listed(self) -> Mapping[Key, Allocation]:
        """Returns the API's last answer, unless it has gone silent and the checkpoint is newer."""
        if not self._listing:
            return {}
        is_readable = self._checkpoint.allocations is not None
        is_newer = is_readable and self._checkpoint.identity != self._listing.checkpoint
        return {} if is_newer and not self._is_answering else self._listing.allocations

    def _from_checkpoint(
        self, listed: Mapping[Key, Allocation]
    ) -> Iterator[tuple[Key, Allocation]]:
        """Yields the checkpoint's entries, with what else is known of their pods."""
        # A container shares devices with the init container before it. Its own entry comes last.
        entries = sorted(
            (
                each
                for each in self._checkpoint.allocations or ()
                if each.pod_uid not in self._ended
            ),
            key=lambda each: (
                _key(each) in listed and listed[_key(each)].container == each.container
            ),
        )
        for entry in entries:
            key, before = _key(entry), self._known.get(_key(entry))
            grant = self._grants.get(key)
            if grant and grant.checkpoint == self._checkpoint.identity:
                continue  # The entry is of the device's previous pod.
            if (named := listed.get(key)) and self._is_same_container(entry, named):
                entry = replace(
                    named, pod_uid=entry.pod_uid, response=entry.response, is_checkpointed=True
                )
            elif before and before.pod_uid in ("", entry.pod_uid):
                state = entry.state if before.state is AllocationState.LOST else before.state
                entry = replace(entry, pod=before.pod, state=state, is_listed=before.is_listed)
            yield key, entry

    def _is_same_container(self, entry: Allocation, listed: Allocation) -> bool:
        assert self._listing
        same_pod = self._listing.pod_uids.get(_key(entry), entry.pod_uid) == entry.pod_uid
        return same_pod and entry.container in ("", listed.container)

    def _unreported(
        self, missing: Mapping[Key, Allocation], reported: Mapping[Key, Allocation]
    ) -> dict[Key, Allocation]:
        """Returns those of the allocations that kubelet no longer reports which may still hold."""
        has_checkpoint = self._checkpoint.allocations is not None
        kept, forgotten = {}, {}
        for key, each in missing.items():
            if key in self._grants or each.state is AllocationState.LOST:
                kept[key] = each
            elif each.pod_uid in self._ended:
                continue
            elif key in self._inherited and (has_checkpoint or self._listing):
                forgotten[key] = each
            elif not has_checkpoint and (each.pod_uid or (each.pod and not self._listing)):
                kept[key] = replace(each, is_checkpointed=False)
        kept |= self._still_running(forgotten) if forgotten else {}
        # Kubelet gives a container new devices if it restarts without any on record.
        renewed = {(each.pod_uid, each.container, each.resource) for each in reported.values()}
        return {
            key: each
            for key, each in kept.items()
            if each.state is not AllocationState.LOST
            or (each.pod_uid, each.container, each.resource) not in renewed
        }

    def _still_running(self, forgotten: Mapping[Key, Allocation]) -> dict[Key, Allocation]:
        running = running_pod_uids(self._root)
        uids = {name: uid for uid, name in names_by_uid(self._root).items()}
        return {
            key: replace(each, pod_uid=uid, state=AllocationState.LOST, is_checkpointed=False)
            for key, each in forgotten.items()
            if (uid := each.pod_uid or uids.get(each.pod, "")) in running
        }


def _key(allocation: Allocation) -> Key:
    return allocation.resource, allocation.device_id
