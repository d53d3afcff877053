"""Pure functions from a resource to what kubelet is told.

Without its C extension protobuf takes longer than all the rest, so what recurs is kept.
Joined, the replies for single containers are one for several.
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
    """Returns all that goes into the device list, in a form that is cheap to compare."""
    return [
        (u.id, u.draining_ids or u.config, u.fault is None, u.numa_node) for u in resource.devices
    ]


def encoded_list(resource: Resource) -> bytes:
    """Returns the ListAndWatchResponse.

    Pure-Python protobuf needs seconds for 32,000 devices. A unit's replicas differ only in their
    IDs, so it encodes the rest once, and each ID is put in front of that.
    """
    devices = []
    for device in resource.devices:
        rest = api.Device(health="Unhealthy" if device.fault else "Healthy")
        if device.numa_node is not None:
            rest.topology.nodes.add(id=device.numa_node)
        encoded = rest.SerializeToString()
        devices += [_field_1(_field_1(each.encode()) + encoded) for each in device.device_ids]
    return b"".join(devices)


def _field_1(value: bytes) -> bytes:
    return _field_1_header(len(value)) + value


@lru_cache(maxsize=256)
def _field_1_header(length: int) -> bytes:
    """Returns the tag and the length with which protobuf begins a field 1 of this length."""
    return api.Device(id="x" * length).SerializeToString()[:-length]


@lru_cache(maxsize=64)
def encoded_preference(ids: tuple[str, ...]) -> bytes:
    """A PreferredAllocationResponse for one container."""
    response = api.PreferredAllocationResponse()
    response.container_responses.add(device_ids=ids)
    return response.SerializeToString()


@lru_cache(maxsize=64)
def wanted_ids(allocate_request: bytes) -> tuple[tuple[str, ...], ...]:
    """For each container."""
    request = api.AllocateRequest.FromString(allocate_request)
    return tuple(tuple(each.device_ids) for each in request.container_requests)


def container_edits(resource: Resource, injection: Injection, ids: Sequence[str]) -> ContainerEdits:
    """Returns what a container gets for these IDs. Raises GRPCError if they are rightly refused."""
    devices = _units(resource, list(dict.fromkeys(ids)))
    return edits_for(injection, devices) if devices else ContainerEdits()


def encoded_response(edits: ContainerEdits) -> bytes:
    """Returns an AllocateResponse for one container."""
    pairs = (tuple(each.items()) for each in (edits.env, edits.annotations, edits.devices))
    return _encoded(*pairs, edits.mounts, edits.cdi_devices)


@lru_cache(maxsize=64)
def _encoded(
    env: Pairs, annotations: Pairs, devices: Pairs, mounts: tuple[Mount, ...], cdi: tuple[str, ...]
) -> bytes:
    response = api.AllocateResponse()
    reply = response.container_responses.add(envs=dict(env), annotations=dict(annotations))
    for mount in mounts:
        reply.mounts.add(
            container_path=mount.container_path,
            host_path=mount.host_path,
            read_only=mount.is_read_only,
        )
    for container_path, host_path in devices:
        reply.devices.add(container_path=container_path, host_path=host_path, permissions="rw")
    for name in cdi:
        reply.cdi_devices.add(name=name)
    return response.SerializeToString()


def _units(resource: Resource, ids: Sequence[str]) -> list[Device]:
    """An ID that is listed Healthy is granted even while it is leaving: a refusal fails the pod."""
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
