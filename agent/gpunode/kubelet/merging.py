"""A pure function that merges the three sources of the device plugins' allocations.

No single source has them all:

- The checkpoint keeps pods that have ended, and may be missing or, on a full disk, out of date.
- The pod-resources API leaves out init containers, and is empty while kubelet starts.
- Our own Allocate responses come a moment before either.

So an allocation is added when any source has it, and removed only when one shows that it has ended.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from gpunode.model import Allocation, AllocationState

# An allocation's resource and device IDs.
Key = tuple[str, tuple[str, ...]]


@dataclass(frozen=True)
class AllocationSources:
    """What the checkpoint, the pod-resources API and our own responses say at one moment."""

    # None while the file is missing or damaged.
    checkpoint: Sequence[Allocation] | None
    # The pod-resources API's answer. None if the running kubelet has given none.
    listed: Mapping[Key, Allocation] | None
    # Our Allocate responses that kubelet may not have recorded yet.
    in_flight: Collection[Key]
    # Those responses since which kubelet has not written its checkpoint.
    unwritten: Collection[Key]
    # The UIDs of all pods in the API's answer. Some may have devices only in an init container.
    listed_uids: Collection[str] = ()


def key_of(allocation: Allocation) -> Key:
    return allocation.resource, allocation.device_ids


def merge(known: Mapping[Key, Allocation], sources: AllocationSources) -> dict[Key, Allocation]:
    """Returns the current allocations, given the `known` ones from the previous merge."""
    listed = sources.listed or {}
    entries: dict[Key, list[Allocation]] = {}
    for entry in sources.checkpoint or ():
        if key_of(entry) not in sources.unwritten:  # That entry is of the device's previous pod.
            entries.setdefault(key_of(entry), []).append(entry)

    merged = {
        key: allocation
        for key, allocation in known.items()
        if _is_kept_unreported(allocation, sources)
    }
    merged = {key: replace(allocation, is_checkpointed=False) for key, allocation in merged.items()}
    for key, of_key in entries.items():
        merged[key] = _from_checkpoint(of_key[-1], known.get(key))
    for key, allocation in listed.items():
        merged[key] = _from_listing(allocation, entries.get(key, ()), known.get(key))

    # An init container's devices belong to the same pod as the ones that the API lists.
    names = {
        allocation.pod_uid: allocation.pod for allocation in merged.values() if allocation.is_listed
    }
    for key, allocation in merged.items():
        if allocation.is_checkpointed and allocation.pod_uid in sources.listed_uids:
            merged[key] = replace(allocation, state=AllocationState.ADMITTED)
    return {
        key: replace(allocation, pod=names[allocation.pod_uid], state=AllocationState.ADMITTED)
        if allocation.is_checkpointed and not allocation.is_listed and allocation.pod_uid in names
        else allocation
        for key, allocation in merged.items()
    }


def _is_kept_unreported(allocation: Allocation, sources: AllocationSources) -> bool:
    """Returns whether the allocation is kept even if neither of kubelet's sources has it."""
    if key_of(allocation) in sources.in_flight:
        return True
    if allocation.state is AllocationState.LOST:
        return False
    if sources.checkpoint is not None:
        # An allocation that only the API has reported ends only when the API leaves it out.
        return sources.listed is None and allocation.is_listed and not allocation.is_checkpointed
    if sources.listed is None:
        return bool(allocation.pod or allocation.pod_uid)
    # It may belong to an init container, or to a pod that a restarted kubelet has yet to receive.
    return bool(allocation.pod_uid) and not allocation.is_listed


def _from_checkpoint(entry: Allocation, before: Allocation | None) -> Allocation:
    """Returns a checkpoint entry, with what was known before if that was of the same pod."""
    if not before or before.pod_uid not in ("", entry.pod_uid):
        return entry
    state = entry.state if before.state is AllocationState.LOST else before.state
    return replace(entry, pod=before.pod, state=state, is_listed=before.is_listed)


def _from_listing(
    listed: Allocation, entries: Sequence[Allocation], before: Allocation | None
) -> Allocation:
    """Returns a listed allocation, with the pod's UID and response from its checkpoint entry.

    A device has two entries if a container gets it after an init container.
    """
    for entry in entries:
        if listed.pod_uid in ("", entry.pod_uid) and entry.container in ("", listed.container):
            return replace(
                listed, pod_uid=entry.pod_uid, response=entry.response, is_checkpointed=True
            )
    is_same_pod = before is not None and before.pod_uid in ("", listed.pod_uid or before.pod_uid)
    return replace(listed, response=before.response) if before and is_same_pod else listed
