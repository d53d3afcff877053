"""What a pod's device IDs and Allocate response tell of the terms on which it was admitted."""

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
    """Returns whether all of these pods could have been admitted on these terms."""
    return config is not None and all(
        each.resource == config.resource
        and config.has_device(device.id, each.device_ids[0])
        and config.has_device(device.id, each.device_ids[-1])
        and _shares_alike(config, device, each)
        for each in allocations
    )


def is_mps_client(allocation: Allocation) -> bool:
    """Returns whether the pod is known to use an MPS daemon, ours or another plugin's."""
    mounts = allocation.response.mounts if allocation.response else ()
    return any("/mps/" in mount.host_path for mount in mounts)


def infer_config(device: Device, allocations: Sequence[Allocation]) -> ResourceConfig:
    """Returns terms that keep these pods of one resource working, if no known terms fit them."""
    resource = allocations[0].resource
    ids = {device_id for each in allocations for device_id in each.device_ids}
    if ids == {device.id}:
        return ResourceConfig(resource)
    responses = [each.response for each in allocations if each.response]
    if clients := [each for each in responses if _uses_our_mps(each, device)]:
        # Without the count, the fewest replicas give no client less memory than it had.
        return ResourceConfig(
            resource, Sharing.MPS, min(_mps_replicas(each) or len(ids) for each in clients)
        )
    return ResourceConfig(resource, Sharing.TIME_SLICING, len(ids))


def is_renumbered(
    device: Device, old_index: str, old_nodes: Collection[str], allocations: Sequence[Allocation]
) -> bool:
    """Returns whether a response names the unit by a number that is no longer its own."""
    lost_nodes = set(old_nodes) - set(device.device_nodes)
    has_new_index = device.is_named_by_index and old_index != device.index
    if not device.device_nodes or not (lost_nodes or has_new_index):
        return False
    return any(
        not lost_nodes.isdisjoint(response.devices.values())
        or (
            has_new_index and not any(device.id in text for text in _device_names(response, device))
        )
        for each in allocations
        if (response := each.response)
    )


def _shares_alike(config: ResourceConfig, device: Device, allocation: Allocation) -> bool:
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
    """Yields each text of a response through which a strategy can choose the container's GPU."""
    yield from (*response.env.values(), *response.annotations.values(), *response.cdi_devices)
    yield from response.devices.values()
    for mount in response.mounts:
        if not _is_our_mps_path(mount.host_path, device):
            yield mount.container_path
