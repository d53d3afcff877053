"""Keeps a GPU on its old terms for as long as a pod holds it, so that none is given out twice.

The pods' own device IDs and Allocate responses decide. What we remember of our earlier offers may
be missing or out of date, so it can only add a reason to wait.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpunode.model import (
    Allocation,
    AllocationState,
    AllocationView,
    Certainty,
    Device,
    Problem,
    ResourceConfig,
    Severity,
    Sharing,
    problem_ids,
)
from gpunode.resources.inference import fits, infer_config, is_mps_client, is_renumbered
from gpunode.util.text import listed

KUBELET_IS_SILENT = Problem(
    problem_ids.POOL_WAITING,
    Severity.WARNING,
    "a change waits, since kubelet does not say which GPUs its pods hold",
    "See whether kubelet runs, and can read its kubelet_internal_checkpoint.",
)


@dataclass(frozen=True)
class AdvertisedDevice:
    """How a unit was last offered. These fields are stored: see docs/pools.md."""

    gpu_id: str
    index: str
    config: ResourceConfig | None = None
    device_nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Transition:
    offered: Sequence[Device]
    served: Mapping[str, AdvertisedDevice]
    problems: Sequence[Problem] = ()
    # The allocations that a change waits for.
    awaited: Sequence[Allocation] = ()
    is_done: bool = True


def plan_transition(
    wanted: Sequence[Device], served: Mapping[str, AdvertisedDevice], view: AllocationView
) -> Transition:
    """Returns what can be offered now: `wanted`, except where that conflicts with a pod."""
    devices = {device.id: device for device in wanted}
    target = {device.id: _as_served(device, served.get(device.id)) for device in wanted}
    places = {key: each for key, each in served.items() if each.gpu_id in devices} | target
    by_unit = _by_unit(view.allocations, places, wanted)
    held = {
        key: own
        for key, own in by_unit.items()
        if _must_wait(devices.get(key), served.get(key), own)
    }
    waits = {key: _waiting(places[key].index, own) for key, own in held.items()}
    unsure = _unsure_gpus(wanted, served, view.certainty)
    holders = [(places[key], devices.get(key)) for key in held]
    blocked = {
        device.id
        for device in wanted
        if device.id not in held and _is_blocked(device, served.get(device.id), holders)
    }

    is_known = view.certainty is not Certainty.UNKNOWN
    returning = {key for key in held if is_known and _may_return(key, by_unit, places)}

    offered: list[Device] = []
    for device in wanted:
        if device.id in held:
            offered += _outgoing(
                device, served.get(device.id), held[device.id], device.id in returning
            )
        elif device.config and device.id not in blocked and device.gpu_id not in unsure:
            offered.append(device)
    for key in sorted(held.keys() - devices.keys()):
        place = places[key]
        gone = replace(devices[place.gpu_id], id=key, index=place.index, device_nodes=())
        offered += _outgoing(replace(gone, fault=waits[key]), place, held[key], False)

    # Only a device list makes kubelet write its checkpoint, so a GPU that waits is never unlisted.
    causes = dict.fromkeys(unsure, KUBELET_IS_SILENT)
    causes |= {places[key].gpu_id: problem for key, problem in waits.items()}
    unlisted = causes.keys() - {device.gpu_id for device in offered}
    offered += [
        replace(device, fault=device.fault or causes[device.gpu_id])
        for device in wanted
        if device.config and device.gpu_id in unlisted
    ]

    pending = held.keys() | blocked | {key for key, each in places.items() if each.gpu_id in unsure}
    kept = {key: each for key, each in served.items() if key in pending or key not in places}
    return Transition(
        offered,
        kept | {key: each for key, each in target.items() if key not in pending},
        [*waits.values(), *([KUBELET_IS_SILENT] if unsure else [])],
        [allocation for own in held.values() for allocation in own],
        is_done=not pending,
    )


def _as_served(device: Device, before: AdvertisedDevice | None) -> AdvertisedDevice:
    if before and not device.device_nodes:  # Where it is cannot be seen just now.
        return replace(before, config=device.config)
    return AdvertisedDevice(device.gpu_id, device.index, device.config, device.device_nodes)


def _by_unit(
    allocations: Sequence[Allocation], hardware_ids: Collection[str], devices: Sequence[Device]
) -> dict[str, list[Allocation]]:
    by_unit: dict[str, list[Allocation]] = {}
    for allocation in allocations:
        for key in allocation.hardware_ids_among(hardware_ids) or _by_device_node(
            allocation, devices
        ):
            by_unit.setdefault(key, []).append(allocation)
    return by_unit


def _by_device_node(allocation: Allocation, devices: Sequence[Device]) -> list[str]:
    """Returns the GPUs of a pod whose plugin, like GKE's, has no UUID in its IDs or responses.

    Only the vendor's own resources count, since others hand out /dev/dri for displays and video.
    """
    nodes = set(allocation.response.devices.values()) if allocation.response else set()
    return [
        device.id
        for device in devices
        if device.is_whole_gpu and not nodes.isdisjoint(device.device_nodes)
        if _is_vendors(allocation.resource, device)
    ]


def _is_vendors(resource: str, device: Device) -> bool:
    return resource.partition("/")[0] == device.default_resource.partition("/")[0]


def _unsure_gpus(
    wanted: Sequence[Device], served: Mapping[str, AdvertisedDevice], certainty: Certainty
) -> set[str]:
    """Returns the GPUs on which a pod that we do not know of could conflict with the offer."""
    if certainty is Certainty.COMPLETE:
        return set()
    return {
        device.gpu_id
        for device in wanted
        if certainty is Certainty.UNKNOWN
        or (device.id in served and served[device.id].config != device.config)
    }


def _must_wait(
    device: Device | None, before: AdvertisedDevice | None, allocations: Sequence[Allocation]
) -> bool:
    if device is None or not fits(device.config, device, allocations):
        return True
    if any(each.state is AllocationState.LOST for each in allocations):
        return True
    # The same IDs may have been handed out with no daemon of ours behind them. Kubelet's next
    # checkpoint will tell.
    unproven = (a for a in allocations if not a.response and not (before and a.is_checkpointed))
    if device.config and device.config.sharing is Sharing.MPS and any(unproven):
        return True
    if before is None:
        return False
    is_altered = before.config != device.config and fits(before.config, device, allocations)
    return is_altered or is_renumbered(device, before.index, before.device_nodes, allocations)


def _is_blocked(
    device: Device,
    before: AdvertisedDevice | None,
    holders: Sequence[tuple[AdvertisedDevice, Device | None]],
) -> bool:
    """Returns whether the unit overlaps another that a pod holds.

    A slice that is gone may have been anywhere on its GPU, except where an unchanged slice is.
    """
    is_new = before is None or before.config != device.config
    return any(
        place.gpu_id == device.gpu_id
        and (device.is_whole_gpu or (other.is_whole_gpu if other else is_new))
        for place, other in holders
    )


def _may_return(
    key: str, by_unit: Mapping[str, Sequence[Allocation]], places: Mapping[str, AdvertisedDevice]
) -> bool:
    """Returns whether kubelet may yet have to admit one of the unit's pods again.

    That pod may instead have ended, and its ID would then go to a new one. So the answer is no if
    a pod that certainly runs has the GPU in a different form.
    """
    gpu_id = places[key].gpu_id
    overlapping = [
        (each, (other, each.resource, each.is_shared, is_mps_client(each)))
        for other, allocations in by_unit.items()
        if places[other].gpu_id == gpu_id and (other == key or gpu_id in (key, other))
        for each in allocations
    ]
    states = {each.state for each, _ in overlapping}
    has_one_form = len({form for _, form in overlapping}) == 1
    return (
        any(each.state is AllocationState.UNCONFIRMED for each in by_unit[key])
        and AllocationState.LOST not in states
        and (has_one_form or AllocationState.ADMITTED not in states)
    )


def _outgoing(
    device: Device,
    before: AdvertisedDevice | None,
    allocations: Sequence[Allocation],
    may_return: bool,
) -> Iterator[Device]:
    """Yields the unit with only its held IDs, under each resource through which pods hold it.

    They are Healthy while kubelet has yet to admit their pods again, or it would refuse them.
    After that they are Unhealthy, or the scheduler would send a queued pod as soon as one ends.
    """
    if before and is_renumbered(device, before.index, before.device_nodes, allocations):
        seen = f"GPU {device.index} has a new number, and a pod's reply has the old one"
        fix = "Delete that pod. The `auto` strategy does not depend on numbers."
        device = replace(
            device,
            fault=device.fault or Problem(problem_ids.POOL_RENUMBERED, Severity.FAULT, seen, fix),
        )
    elif not may_return:
        device = replace(device, fault=device.fault or _waiting(device.index, allocations))
    ours = [each for each in allocations if each.hardware_id == device.id]
    for resource in dict.fromkeys(each.resource for each in ours):
        own = [each for each in ours if each.resource == resource]
        known = [config for config in (before and before.config, device.config) if config]
        # Any other resource is another plugin's, and we must not register it.
        if _is_vendors(resource, device) or any(config.resource == resource for config in known):
            config = next((each for each in known if fits(each, device, own)), None)
            ids = tuple(sorted({device_id for each in own for device_id in each.device_ids}))
            yield replace(device, config=config or infer_config(device, own), draining_ids=ids)


def _waiting(index: str, allocations: Sequence[Allocation]) -> Problem:
    if lost := {each.owner for each in allocations if each.state is AllocationState.LOST}:
        seen = (
            f"kubelet restarted without its checkpoint and no longer knows that "
            f"{listed(sorted(lost))} has GPU {index}, so that GPU takes no new pods"
        )
        return Problem(
            problem_ids.KUBELET_ALLOCATION_LOST,
            Severity.WARNING,
            seen,
            "Let that pod end, or delete it.",
        )
    pods = listed(sorted({each.owner for each in allocations}))
    seen = f"a change to GPU {index} waits for {pods}, and it takes no new pods meanwhile"
    return Problem(
        problem_ids.POOL_WAITING, Severity.WARNING, seen, "Let those pods end, or delete them."
    )
