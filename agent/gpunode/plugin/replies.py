"""Pure functions from an inventory to what kubelet is told."""

from collections.abc import Sequence

from grpclib import GRPCError, Status

from gpunode.model import Gpu, Inventory
from gpunode.plugin.api import deviceplugin_pb2 as api

OPTIONS = api.DevicePluginOptions(get_preferred_allocation_available=True)


def device_list(gpus: Sequence[Gpu]) -> api.ListAndWatchResponse:
    reply = api.ListAndWatchResponse()
    for gpu in gpus:
        device = reply.devices.add(id=gpu.id, health="Healthy" if gpu.healthy else "Unhealthy")
        if gpu.numa_node is not None:
            device.topology.nodes.add(id=gpu.numa_node)
    return reply


def allocation(inventory: Inventory, ids: Sequence[str]) -> api.ContainerAllocateResponse:
    """Device nodes always go in the reply: those that a hook adds are lost at a daemon-reload."""
    by_id = {gpu.id: gpu for gpu in inventory.gpus}
    gpus = []
    for device_id in dict.fromkeys(ids):
        gpu = by_id.get(device_id)
        if gpu is None:
            reason = f"{inventory.resource} has no device {device_id[:100]!r}"
            raise GRPCError(Status.INVALID_ARGUMENT, reason)
        if gpu.fault:
            raise GRPCError(Status.FAILED_PRECONDITION, f"{gpu.id} is unhealthy: {gpu.fault.seen}")
        gpus.append(gpu)

    reply = api.ContainerAllocateResponse()
    if not gpus:
        return reply
    if inventory.visible_devices_variable:
        reply.envs[inventory.visible_devices_variable] = ",".join(gpu.id for gpu in gpus)
    own_nodes = (node for gpu in gpus for node in gpu.device_nodes)
    for node in (*inventory.shared_device_nodes, *own_nodes):
        reply.devices.add(container_path=node, host_path=node, permissions="rw")
    return reply
