"""Pure functions that build the device plugin's encoded responses to kubelet.

Without its C extension, protobuf takes longer than the rest of a call, so recurring messages are
cached. Concatenating the encoded responses for single containers gives the response for several.
"""

from collections.abc import Sequence
from functools import lru_cache

from grpclib import GRPCError, Status

from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.model import ContainerEdits, Device, Injection, Mount, Resource, hardware_id_of
from gpunode.resources.injection.edits import edits_for

OPTIONS = api.DevicePluginOptions(get_preferred_allocation_available=True)

Pairs = tuple[tuple[str, str], ...]


def listing(resource: Resource) -> object:
    """Returns everything that goes into the device list, in a form that is cheap to compare."""
    return resource.readmission_ids, [
        (device.id, device.leaving_ids or device.config, device.fault is None, device.numa_node)
        for device in resource.devices
    ]


def encoded_list(resource: Resource) -> bytes:
    """Returns the encoded ListAndWatchResponse.

    Pure-Python protobuf needs seconds for 32,000 devices. A device's replicas differ only in their
    IDs, so the other fields are encoded once, and each ID is put in front of them.
    """
    devices = []
    for device in resource.devices:
        healthy = _other_fields("Healthy", device.numa_node)
        usual = _other_fields("Unhealthy", device.numa_node) if device.fault else healthy
        for device_id in device.device_ids:
            fields = healthy if device_id in resource.readmission_ids else usual
            devices.append(_field_1(_field_1(device_id.encode()) + fields))
    return b"".join(devices)


@lru_cache(maxsize=64)
def _other_fields(health: str, numa_node: int | None) -> bytes:
    """Returns an encoded Device without its ID."""
    device = api.Device(health=health)
    if numa_node is not None:
        device.topology.nodes.add(id=numa_node)
    return device.SerializeToString()


def _field_1(value: bytes) -> bytes:
    """Encodes field 1, which is both a Device's ID and an item of a ListAndWatchResponse."""
    return _field_1_header(len(value)) + value


@lru_cache(maxsize=256)
def _field_1_header(length: int) -> bytes:
    """Returns the tag and the length with which protobuf begins a field 1 of this length."""
    return api.Device(id="x" * length).SerializeToString()[:-length]


@lru_cache(maxsize=64)
def encoded_preference(ids: tuple[str, ...]) -> bytes:
    """Returns the encoded PreferredAllocationResponse for one container."""
    response = api.PreferredAllocationResponse()
    response.container_responses.add(device_ids=ids)
    return response.SerializeToString()


@lru_cache(maxsize=64)
def requested_ids(allocate_request: bytes) -> tuple[tuple[str, ...], ...]:
    """Returns the device IDs in an encoded AllocateRequest, for each container."""
    request = api.AllocateRequest.FromString(allocate_request)
    return tuple(tuple(container.device_ids) for container in request.container_requests)


def container_edits(resource: Resource, injection: Injection, ids: Sequence[str]) -> ContainerEdits:
    """Returns the edits for a container with these device IDs. Raises GRPCError to refuse them."""
    devices = _validated_devices(resource, list(dict.fromkeys(ids)))
    return edits_for(injection, devices) if devices else ContainerEdits()


def encoded_response(edits: ContainerEdits) -> bytes:
    """Returns the encoded AllocateResponse for one container."""
    pairs = (tuple(mapping.items()) for mapping in (edits.env, edits.annotations, edits.devices))
    return _encoded(*pairs, edits.mounts, edits.cdi_devices)


@lru_cache(maxsize=64)
def _encoded(
    env: Pairs, annotations: Pairs, devices: Pairs, mounts: tuple[Mount, ...], cdi: tuple[str, ...]
) -> bytes:
    response = api.AllocateResponse()
    container = response.container_responses.add(envs=dict(env), annotations=dict(annotations))
    for mount in mounts:
        container.mounts.add(
            container_path=mount.container_path,
            host_path=mount.host_path,
            read_only=mount.is_read_only,
        )
    for container_path, host_path in devices:
        container.devices.add(container_path=container_path, host_path=host_path, permissions="rw")
    for name in cdi:
        container.cdi_devices.add(name=name)
    return response.SerializeToString()


def _validated_devices(resource: Resource, ids: Sequence[str]) -> list[Device]:
    """Returns the devices with these device IDs, or raises GRPCError if the request is invalid.

    An ID that is advertised as Healthy is allocated even while it is leaving, because a refusal
    would fail the pod.
    """
    devices = {device.id: device for device in resource.devices}
    for device_id in ids:
        device = devices.get(hardware_id_of(device_id))
        if device is None or not device.has_device(device_id):
            reason = f"{resource.name} has no device {device_id[:100]!r}"
            raise GRPCError(Status.INVALID_ARGUMENT, reason)
        if device.fault:
            raise GRPCError(
                Status.FAILED_PRECONDITION, f"{device.id} is unhealthy: {device.fault.seen}"
            )
        if device.is_one_per_container and len(ids) > 1:
            reason = f"{resource.name} is shared, so a container may ask for 1 and not {len(ids)}"
            raise GRPCError(Status.INVALID_ARGUMENT, reason)
    return [devices[hardware_id] for hardware_id in dict.fromkeys(map(hardware_id_of, ids))]
