"""A pure function that merges what kubelet's sources say of its device plugins' allocations.

No single source has them all:

- The checkpoint keeps pods that have ended, and may be missing or, on a full disk, out of date.
- The pod-resources API leaves out init containers, and is empty while kubelet starts.
- Our own Allocate responses come a moment before either.

So an allocation is added when any source has it, and removed only when one shows that it is over.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from gpunode.model import Allocation, AllocationState

# A resource and device IDs.
Key = tuple[str, tuple[str, ...]]


@dataclass(frozen=True)
class Sources:
    # None while the file is missing or damaged.
    checkpoint: Sequence[Allocation] | None
    # The pod-resources API's answer. None if the kubelet that runs now has given none.
    listed: Mapping[Key, Allocation] | None
    # What we have granted, and kubelet may not have recorded yet.
    in_flight: Collection[Key]
    # Those of them since which kubelet has not written its checkpoint.
    unwritten: Collection[Key]


def key_of(allocation: Allocation) -> Key:
    return allocation.resource, allocation.device_ids


def merge(known: Mapping[Key, Allocation], sources: Sources) -> dict[Key, Allocation]:
    """Returns the allocations that hold now. `known` has those that held a moment ago."""
    listed = sources.listed or {}
    entries: dict[Key, list[Allocation]] = {}
    for entry in sources.checkpoint or ():
        if key_of(entry) not in sources.unwritten:  # That entry is of the device's previous pod.
            entries.setdefault(key_of(entry), []).append(entry)

    merged = {key: each for key, each in known.items() if _outlasts_silence(each, sources)}
    merged = {key: replace(each, is_checkpointed=False) for key, each in merged.items()}
    for key, own in entries.items():
        merged[key] = _from_checkpoint(own[-1], known.get(key))
    for key, each in listed.items():
        merged[key] = _from_listing(each, entries.get(key, ()), known.get(key))

    # An init container's devices belong to the same pod as the ones that the API lists.
    names = {each.pod_uid: each.pod for each in merged.values() if each.is_listed}
    return {
        key: replace(each, pod=names[each.pod_uid], state=AllocationState.ADMITTED)
        if each.is_checkpointed and not each.is_listed and each.pod_uid in names
        else each
        for key, each in merged.items()
    }


def _outlasts_silence(allocation: Allocation, sources: Sources) -> bool:
    """Returns whether the allocation is kept even if neither of kubelet's sources has it."""
    if key_of(allocation) in sources.in_flight:
        return True
    if allocation.state is AllocationState.LOST:
        return False
    if sources.checkpoint is not None:
        # Only the API can end what only the API has told of.
        return sources.listed is None and allocation.is_listed and not allocation.is_checkpointed
    if sources.listed is None:
        return bool(allocation.pod or allocation.pod_uid)
    # It may be an init container's, or that of a pod which kubelet has not heard of again.
    return bool(allocation.pod_uid) and not allocation.is_listed


def _from_checkpoint(entry: Allocation, before: Allocation | None) -> Allocation:
    if not before or before.pod_uid not in ("", entry.pod_uid):
        return entry
    state = entry.state if before.state is AllocationState.LOST else before.state
    return replace(entry, pod=before.pod, state=state, is_listed=before.is_listed)


def _from_listing(
    listed: Allocation, entries: Sequence[Allocation], before: Allocation | None
) -> Allocation:
    """A device has two entries if a container has it after an init container."""
    for entry in entries:
        if listed.pod_uid in ("", entry.pod_uid) and entry.container in ("", listed.container):
            return replace(
                listed, pod_uid=entry.pod_uid, response=entry.response, is_checkpointed=True
            )
    is_same_pod = before is not None and before.pod_uid in ("", listed.pod_uid or before.pod_uid)
    return replace(listed, response=before.response) if before and is_same_pod else listed
