"""Infers the resource config under which a pod got a device, from its IDs and Allocate response.

An MPS client is recognised by its mounts. MPS daemons keep their files below a directory named
`mps`, and MpsControl requires the paths of gpunode's own daemons to contain `mps/GPU-ID`.
"""

from collections.abc import Collection, Iterator, Sequence

from gpunode.model import (
    MPS_REPLICAS_ANNOTATION,
    Allocation,
    ContainerEdits,
    Device,
    ResourceConfig,
    Sharing,
)


def fits(config: ResourceConfig | None, device: Device, allocations: Sequence[Allocation]) -> bool:
    """Returns whether all of these allocations could have been made under this resource config."""
    return config is not None and all(
        allocation.resource == config.resource
        and config.has_device(device.id, allocation.device_ids[0])
        and config.has_device(device.id, allocation.device_ids[-1])
        and _sharing_matches(config, device, allocation)
        for allocation in allocations
    )


def is_mps_client(allocation: Allocation) -> bool:
    """Returns whether the pod is known to use an MPS daemon, ours or another plugin's."""
    mounts = allocation.response.mounts if allocation.response else ()
    return any("/mps/" in mount.host_path for mount in mounts)


def infer_config(device: Device, allocations: Sequence[Allocation]) -> ResourceConfig:
    """Returns a resource config that keeps these pods working, for when no known config fits.

    The allocations must all be of one resource.
    """
    resource = allocations[0].resource
    ids = {device_id for allocation in allocations for device_id in allocation.device_ids}
    if ids == {device.id}:
        return ResourceConfig(resource)
    responses = [allocation.response for allocation in allocations if allocation.response]
    if clients := [response for response in responses if _uses_our_mps(response, device)]:
        # If a response lacks the replica count, assume the fewest replicas possible, since that
        # gives no client less memory than it had.
        return ResourceConfig(
            resource, Sharing.MPS, min(_mps_replicas(response) or len(ids) for response in clients)
        )
    return ResourceConfig(resource, Sharing.TIME_SLICING, len(ids))


def is_renumbered(
    device: Device, old_index: str, old_nodes: Collection[str], allocations: Sequence[Allocation]
) -> bool:
    """Returns whether a response names the device by an index or device node that has changed."""
    lost_nodes = set(old_nodes) - set(device.device_nodes)
    has_new_index = device.is_named_by_index and old_index != device.index
    if not device.device_nodes or not (lost_nodes or has_new_index):
        return False
    return any(
        not lost_nodes.isdisjoint(response.devices.values())
        or (
            has_new_index and not any(device.id in text for text in _device_names(response, device))
        )
        for allocation in allocations
        if (response := allocation.response)
    )


def _sharing_matches(config: ResourceConfig, device: Device, allocation: Allocation) -> bool:
    response = allocation.response
    if config.sharing is not Sharing.MPS:
        return not is_mps_client(allocation)
    return response is None or (
        _uses_our_mps(response, device) and _mps_replicas(response) in (None, config.replicas)
    )


def _uses_our_mps(response: ContainerEdits, device: Device) -> bool:
    return any(_is_our_mps_path(mount.host_path, device) for mount in response.mounts)


def _is_our_mps_path(path: str, device: Device) -> bool:
    return f"mps/{device.gpu_id}" in path


def _mps_replicas(response: ContainerEdits) -> int | None:
    count = response.annotations.get(MPS_REPLICAS_ANNOTATION, "")
    return int(count) if count.isdecimal() else None


def _device_names(response: ContainerEdits, device: Device) -> Iterator[str]:
    """Yields each string of a response through which a strategy can name the container's GPU."""
    yield from (*response.env.values(), *response.annotations.values(), *response.cdi_devices)
    yield from response.devices.values()
    for mount in response.mounts:
        if not _is_our_mps_path(mount.host_path, device):
            yield mount.container_path
