"""Our resources and device IDs beside those that kubelet has been told of."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from gpunode.model import Device, Snapshot, hardware_id_of, problem_ids
from gpunode.util.text import counted, listed

IdsByResource = Mapping[str, Set[str]]


@dataclass(frozen=True)
class Comparison:
    name: str
    kept: int
    lost: list[str]
    added: list[str]
    # Kubelet names only healthy devices. These many more are in the Node's capacity.
    unnamed: int
    withdrawn: list[str]

    def obstacles(self) -> Iterator[str]:
        for verb, ids, allowed in (("lose", self.lost, 0), ("gain", self.added, self.unnamed)):
            if len(ids) > allowed:
                yield f"{self.name} would {verb} {counted(len(ids), 'ID')}: {listed(ids, 2)}"


def of_gpus(snapshot: Snapshot, ids: IdsByResource) -> IdsByResource:
    """Without the resources of network cards and the like."""
    known = {gpu.id for gpu in snapshot.gpus}
    known |= {each.id for gpu in snapshot.gpus for each in gpu.topology.slices}
    return {
        name: own
        for name, own in ids.items()
        if name in snapshot.resources or known.intersection(map(hardware_id_of, own))
    }


def unexplained(
    snapshot: Snapshot, advertised: IdsByResource, capacity: Mapping[str, int]
) -> Iterator[str]:
    """For a plugin that is down just now, the Node's capacity is all that there is to go by."""
    silent = {each.domain for each in snapshot.inventories}
    silent -= {name.partition("/")[0] for name in advertised}
    for name, count in sorted(capacity.items()):
        (domain, _, short), resource = name.partition("/"), snapshot.resources.get(name)
        is_of_gpus = domain in silent and (resource or short.startswith(("gpu", "mig-")))
        if is_of_gpus and count not in (0, resource and resource.total):
            yield f"the Node has {count} of {name}, whose plugin does not say just now which"


def compare(
    snapshot: Snapshot,
    planned: Sequence[Device],
    advertised: IdsByResource,
    held: IdsByResource,
    capacity: Mapping[str, int],
) -> Iterator[Comparison]:
    """Compares each resource with what we would offer once no change waits for a pod.

    Where a vendor has no plugin now, all of ours may come, and only what pods hold counts.
    """
    offered = [device for resource in snapshot.resources.values() for device in resource.devices]
    withdrawn = {
        device.id
        for device in offered
        if device.fault and device.fault.id != problem_ids.POOL_WAITING
    }
    by_name: dict[str, list[Device]] = {}
    for device in planned:
        if device.config:
            by_name.setdefault(device.config.resource, []).append(device)
    domains = {name.partition("/")[0] for name in advertised}
    for name in sorted({*advertised, *held, *by_name}):
        devices = by_name.get(name, [])
        ours = {each for device in devices for each in device.device_ids}
        theirs = {*advertised.get(name, ()), *held.get(name, ())}
        room = capacity.get(name, 0) if name.partition("/")[0] in domains else len(ours)
        yield Comparison(
            name,
            kept=len(theirs & ours),
            lost=sorted(theirs - ours),
            added=sorted(ours - theirs),
            unnamed=max(0, room - len(theirs)),
            withdrawn=[device.id for device in devices if device.fault or device.id in withdrawn],
        )
