"""Delays a change to a device until its pods have ended, so that no GPU is allocated twice.

Such a device is *leaving*: it keeps its old resource config, and only the device IDs that its pods
have are advertised. The pods' own device IDs and Allocate responses decide what must wait. Our
record of what we advertised earlier may be missing or out of date, so it can only add a reason to
wait.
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
    "a change to the GPUs is delayed, since kubelet does not say which of them are allocated",
    "Check that kubelet is running, and that its kubelet_internal_checkpoint file can be read.",
)


@dataclass(frozen=True)
class AdvertisedDevice:
    """How a device was last advertised.

    These fields are stored: see docs/internals/file-formats.md.
    """

    gpu_id: str
    index: str
    config: ResourceConfig | None = None
    device_nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Transition:
    """What can be advertised now, on the way to the wanted devices."""

    advertised: Sequence[Device]
    # What to pass as `previous` next time. A device that waits keeps its old entry.
    remembered: Mapping[str, AdvertisedDevice]
    problems: Sequence[Problem] = ()
    # The allocations that a change waits for.
    awaited: Sequence[Allocation] = ()
    is_done: bool = True


def plan_transition(
    wanted: Sequence[Device], previous: Mapping[str, AdvertisedDevice], view: AllocationView
) -> Transition:
    """Returns what can be advertised now: `wanted`, except where that conflicts with a pod.

    `previous` has how each device was last advertised, by hardware ID. Every `key` below is a
    hardware ID too.
    """
    devices = {device.id: device for device in wanted}
    planned = {device.id: _as_advertised(device, previous.get(device.id)) for device in wanted}
    # Pods may also have partitions that no longer exist, on a GPU that does.
    known = {key: entry for key, entry in previous.items() if entry.gpu_id in devices} | planned
    by_device = _by_hardware_id(view.allocations, known, wanted)
    leaving = {
        key: allocations
        for key, allocations in by_device.items()
        if _must_wait(devices.get(key), previous.get(key), allocations)
    }
    waits = {key: _waiting(known[key].index, leaving[key]) for key in leaving}
    unsure = _unsure_gpus(wanted, previous, view.certainty)
    occupied = [(known[key], devices.get(key)) for key in leaving]
    blocked = {
        device.id
        for device in wanted
        if device.id not in leaving and _is_blocked(device, previous.get(device.id), occupied)
    }
    is_known = view.certainty is not Certainty.UNKNOWN
    returning = {key for key in leaving if is_known and _may_return(key, by_device, known)}

    advertised: list[Device] = []
    for device in wanted:
        if device.id in leaving:
            advertised += _leaving(
                device, previous.get(device.id), leaving[device.id], device.id in returning
            )
        elif device.config and device.id not in blocked and device.gpu_id not in unsure:
            advertised.append(device)
    # A partition that is gone stays listed, as Unhealthy, until its pods have ended.
    for key in sorted(leaving.keys() - devices.keys()):
        entry = known[key]
        gone = replace(devices[entry.gpu_id], id=key, index=entry.index, device_nodes=())
        advertised += _leaving(replace(gone, fault=waits[key]), entry, leaving[key], False)

    # A GPU that waits stays listed, as Unhealthy, because only a device list makes kubelet write
    # its checkpoint.
    causes = dict.fromkeys(unsure, KUBELET_IS_SILENT)
    causes |= {known[key].gpu_id: problem for key, problem in waits.items()}
    unlisted = causes.keys() - {device.gpu_id for device in advertised}
    advertised += [
        replace(device, fault=device.fault or causes[device.gpu_id])
        for device in wanted
        if device.config and device.gpu_id in unlisted
    ]

    pending = leaving.keys() | blocked | {key for key in known if known[key].gpu_id in unsure}
    kept = {key: entry for key, entry in previous.items() if key in pending or key not in known}
    return Transition(
        advertised,
        kept | {key: entry for key, entry in planned.items() if key not in pending},
        [*waits.values(), *([KUBELET_IS_SILENT] if unsure else [])],
        [allocation for allocations in leaving.values() for allocation in allocations],
        is_done=not pending,
    )


def _as_advertised(device: Device, before: AdvertisedDevice | None) -> AdvertisedDevice:
    if before and not device.device_nodes:  # The driver cannot report its nodes at the moment.
        return replace(before, config=device.config)
    return AdvertisedDevice(device.gpu_id, device.index, device.config, device.device_nodes)


def _by_hardware_id(
    allocations: Sequence[Allocation], hardware_ids: Collection[str], devices: Sequence[Device]
) -> dict[str, list[Allocation]]:
    grouped: dict[str, list[Allocation]] = {}
    for allocation in allocations:
        found = allocation.hardware_ids_among(hardware_ids) or _by_device_node(allocation, devices)
        for hardware_id in found:
            grouped.setdefault(hardware_id, []).append(allocation)
    return grouped


def _by_device_node(allocation: Allocation, devices: Sequence[Device]) -> list[str]:
    """Returns the GPUs of a pod whose plugin, like GKE's, has no UUID in its IDs or responses.

    Only the vendor's own resources count, since other plugins give /dev/dri to pods for video.
    """
    nodes = set(allocation.response.devices.values()) if allocation.response else set()
    return [
        device.id
        for device in devices
        if device.is_whole_gpu and not nodes.isdisjoint(device.device_nodes)
        if _is_in_vendor_domain(allocation.resource, device)
    ]


def _is_in_vendor_domain(resource: str, device: Device) -> bool:
    return resource.partition("/")[0] == device.default_resource.partition("/")[0]


def _unsure_gpus(
    wanted: Sequence[Device], previous: Mapping[str, AdvertisedDevice], certainty: Certainty
) -> set[str]:
    """Returns the GPUs on which a pod that we do not know of could conflict with `wanted`."""
    if certainty is Certainty.COMPLETE:
        return set()
    return {
        device.gpu_id
        for device in wanted
        if certainty is Certainty.UNKNOWN
        or (device.id in previous and previous[device.id].config != device.config)
    }


def _must_wait(
    device: Device | None, before: AdvertisedDevice | None, allocations: Sequence[Allocation]
) -> bool:
    """Returns whether the device must drain, because it cannot be as wanted under these pods."""
    if device is None or not fits(device.config, device, allocations):
        return True
    if any(allocation.state is AllocationState.LOST for allocation in allocations):
        return True
    # The same IDs may have been allocated with no MPS daemon of ours behind them. The responses in
    # kubelet's next checkpoint will show whether they were.
    unproven = (
        allocation
        for allocation in allocations
        if not allocation.response and not (before and allocation.is_checkpointed)
    )
    if device.config and device.config.sharing is Sharing.MPS and any(unproven):
        return True
    if before is None:
        return False
    is_altered = before.config != device.config and fits(before.config, device, allocations)
    return is_altered or is_renumbered(device, before.index, before.device_nodes, allocations)


def _is_blocked(
    device: Device,
    before: AdvertisedDevice | None,
    occupied: Sequence[tuple[AdvertisedDevice, Device | None]],
) -> bool:
    """Returns whether the device overlaps another device that is leaving.

    `occupied` has each leaving device's entry, and the device itself if it still exists. A
    partition that is gone may have been anywhere on its GPU, except where an unchanged one is.
    """
    is_new = before is None or before.config != device.config
    return any(
        entry.gpu_id == device.gpu_id
        and (device.is_whole_gpu or (current.is_whole_gpu if current else is_new))
        for entry, current in occupied
    )


def _may_return(
    hardware_id: str,
    by_device: Mapping[str, Sequence[Allocation]],
    known: Mapping[str, AdvertisedDevice],
) -> bool:
    """Returns whether kubelet may still have to admit one of the device's pods again.

    That pod may instead have ended, and its device ID would then go to a new pod. So the answer is
    no if a pod that certainly runs has the GPU in a different form: as another partition or the
    whole GPU, under another resource, or with another kind of sharing.
    """
    gpu_id = known[hardware_id].gpu_id
    states, forms = set(), set()
    for other_id, allocations in by_device.items():
        is_on_same_gpu = known[other_id].gpu_id == gpu_id
        if is_on_same_gpu and (other_id == hardware_id or gpu_id in (hardware_id, other_id)):
            for allocation in allocations:
                states.add(allocation.state)
                is_client = is_mps_client(allocation)
                forms.add((other_id, allocation.resource, allocation.is_shared, is_client))
    own_states = {allocation.state for allocation in by_device[hardware_id]}
    return (
        AllocationState.UNCONFIRMED in own_states
        and AllocationState.LOST not in states
        and (len(forms) == 1 or AllocationState.ADMITTED not in states)
    )


def _leaving(
    device: Device,
    before: AdvertisedDevice | None,
    allocations: Sequence[Allocation],
    may_return: bool,
) -> Iterator[Device]:
    """Yields the device with only its allocated IDs, once for each resource that has any.

    They are Healthy while kubelet has yet to admit their pods again, since it would otherwise
    refuse those pods. After that they are Unhealthy, since the scheduler would otherwise send a
    queued pod as soon as one ends.
    """
    if before and is_renumbered(device, before.index, before.device_nodes, allocations):
        seen = f"GPU {device.index} has a new number, and a pod's Allocate response has the old one"
        fix = "Delete that pod. The `auto` injection strategy does not depend on GPU numbers."
        renumbered = Problem(problem_ids.POOL_RENUMBERED, Severity.FAULT, seen, fix)
        device = replace(device, fault=device.fault or renumbered)
    elif not may_return:
        device = replace(device, fault=device.fault or _waiting(device.index, allocations))
    of_device = [allocation for allocation in allocations if allocation.hardware_id == device.id]
    known = [config for config in (before and before.config, device.config) if config]
    our_resources = {config.resource for config in known}
    for resource in dict.fromkeys(allocation.resource for allocation in of_device):
        # Any other resource is another plugin's, and we must not register it.
        if resource in our_resources or _is_in_vendor_domain(resource, device):
            pods = [allocation for allocation in of_device if allocation.resource == resource]
            config = next((config for config in known if fits(config, device, pods)), None)
            ids = tuple(sorted({device_id for pod in pods for device_id in pod.device_ids}))
            yield replace(device, config=config or infer_config(device, pods), leaving_ids=ids)


def _waiting(index: str, allocations: Sequence[Allocation]) -> Problem:
    """Returns the problem that explains why a leaving device takes no new pods."""
    if lost := {
        allocation.owner for allocation in allocations if allocation.state is AllocationState.LOST
    }:
        seen = (
            f"kubelet restarted without its checkpoint and no longer knows that "
            f"{listed(sorted(lost))} has GPU {index}, so that GPU takes no new pods"
        )
        fix = "Let that pod end, or delete it."
        return Problem(problem_ids.KUBELET_ALLOCATION_LOST, Severity.WARNING, seen, fix)
    pods = listed(sorted({allocation.owner for allocation in allocations}))
    seen = f"a change to GPU {index} waits for {pods}, and the GPU takes no new pods meanwhile"
    fix = "Let those pods end, or delete them."
    return Problem(problem_ids.POOL_WAITING, Severity.WARNING, seen, fix)
