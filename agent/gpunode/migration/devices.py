"""Compares gpunode's resources and device IDs with those that kubelet has now."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from gpunode.model import Device, Snapshot, hardware_id_of, problem_ids
from gpunode.util.text import counted, listed

IdsByResource = Mapping[str, Set[str]]


@dataclass(frozen=True)
class Comparison:
    """How one resource's device IDs would change. The fields are keys of `gpunode diff --json`."""

    name: str
    kept: int
    lost: list[str]
    added: list[str]
    # Kubelet lists only healthy devices. The Node's capacity has this many more than it lists.
    unnamed: int
    # The devices that gpunode would advertise as Unhealthy.
    withdrawn: list[str]

    def obstacles(self) -> Iterator[str]:
        """Yields a message for each change that should block the migration."""
        for verb, ids, allowed in (("lose", self.lost, 0), ("gain", self.added, self.unnamed)):
            if len(ids) > allowed:
                yield f"{self.name} would {verb} {counted(len(ids), 'ID')}: {listed(ids, 2)}"


def only_gpu_resources(snapshot: Snapshot, ids: IdsByResource) -> IdsByResource:
    """Returns the GPU resources, without those of other devices such as network cards."""
    known = {gpu.id for gpu in snapshot.gpus}
    known |= {partition.id for gpu in snapshot.gpus for partition in gpu.topology.slices}
    return {
        name: device_ids
        for name, device_ids in ids.items()
        if name in snapshot.resources or known.intersection(map(hardware_id_of, device_ids))
    }


def capacity_obstacles(
    snapshot: Snapshot, advertised: IdsByResource, capacity: Mapping[str, int]
) -> Iterator[str]:
    """Yields a message for each resource in the Node's capacity that gpunode would not match.

    This covers vendors whose plugin is down, for which the capacity is the only evidence.
    """
    without_plugin = {inventory.domain for inventory in snapshot.inventories}
    without_plugin -= {name.partition("/")[0] for name in advertised}
    for name, count in sorted(capacity.items()):
        (domain, _, short_name), resource = name.partition("/"), snapshot.resources.get(name)
        is_gpu_resource = domain in without_plugin and (
            resource or short_name.startswith(("gpu", "mig-"))
        )
        if is_gpu_resource and count not in (0, resource and resource.total):
            yield f"the Node has {count} of {name}, but its plugin lists no devices now"


def compare(
    snapshot: Snapshot,
    planned: Sequence[Device],
    advertised: IdsByResource,
    allocated: IdsByResource,
    capacity: Mapping[str, int],
) -> Iterator[Comparison]:
    """Compares each resource with what gpunode would advertise once nothing is leaving.

    If a vendor has no plugin now, gpunode may add any of its devices, and only the IDs that are
    allocated to pods must stay.
    """
    current = [device for resource in snapshot.resources.values() for device in resource.devices]
    withdrawn = {
        device.id
        for device in current
        if device.fault and device.fault.id != problem_ids.POOL_WAITING
    }
    by_name: dict[str, list[Device]] = {}
    for device in planned:
        if device.config:
            by_name.setdefault(device.config.resource, []).append(device)
    domains = {name.partition("/")[0] for name in advertised}
    for name in sorted({*advertised, *allocated, *by_name}):
        devices = by_name.get(name, [])
        ours = {device_id for device in devices for device_id in device.device_ids}
        theirs = {*advertised.get(name, ()), *allocated.get(name, ())}
        expected_count = capacity.get(name, 0) if name.partition("/")[0] in domains else len(ours)
        yield Comparison(
            name,
            kept=len(theirs & ours),
            lost=sorted(theirs - ours),
            added=sorted(ours - theirs),
            unnamed=max(0, expected_count - len(theirs)),
            withdrawn=[device.id for device in devices if device.fault or device.id in withdrawn],
        )
