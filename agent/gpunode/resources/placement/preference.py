"""Answers GetPreferredAllocation: which of the free device IDs a container should get."""

import heapq
from collections import Counter
from collections.abc import Sequence

from gpunode.model import Device, Resource, hardware_id_of
from gpunode.resources.placement.affinity import affinities
from gpunode.resources.placement.grouping import best_group
from gpunode.resources.placement.packing import pack


def prefer(
    resource: Resource, available: Sequence[str], required: Sequence[str], size: int
) -> list[str]:
    """Returns up to `size` device IDs: the required ones, and the best of the available ones.

    No request is an error. If the answer is too short, kubelet chooses the rest itself.
    """
    chosen = dict.fromkeys(required)
    devices = {
        device.id: device
        for device in resource.devices
        if not device.fault and not device.leaving_ids
    }
    free: dict[str, list[str]] = {}
    for device_id in dict.fromkeys(available):
        if device_id not in chosen and (hardware_id := hardware_id_of(device_id)) in devices:
            free.setdefault(hardware_id, []).append(device_id)
    needed = size - len(chosen)
    if needed <= 0:
        return list(chosen)
    if all(
        device.is_whole_gpu and device.config and device.config.replicas == 1
        for device in devices.values()
    ):
        return [*chosen, *_whole_gpus(resource, free, list(chosen), needed)]
    if all(device.config and device.config.replicas == 1 for device in devices.values()):
        return [*chosen, *_partitions(resource, free, list(chosen), needed)]
    return [*chosen, *_replicas([*devices.values()], free, list(chosen), needed)]


def _whole_gpus(
    resource: Resource, free: dict[str, list[str]], chosen: Sequence[str], needed: int
) -> list[str]:
    gpus = [gpu for gpu in resource.inventory.gpus if gpu.id in free or gpu.id in chosen]
    if needed < len(free):
        required = [position for position, gpu in enumerate(gpus) if gpu.id not in free]
        scores = affinities(gpus, resource.inventory.pci_devices)
        gpus = [gpus[position] for position in best_group(scores, required, len(required) + needed)]
    return [free[gpu.id][0] for gpu in gpus if gpu.id in free]


def _partitions(
    resource: Resource, free: dict[str, list[str]], chosen: Sequence[str], needed: int
) -> list[str]:
    gpus = resource.inventory.gpus
    positions = {gpu.id: position for position, gpu in enumerate(gpus)}
    free_ids: list[list[str]] = [[] for _ in gpus]
    required = [0] * len(gpus)
    for device in resource.devices:
        free_ids[positions[device.gpu_id]] += free.get(device.id, ())
        required[positions[device.gpu_id]] += device.id in chosen
    scores = affinities(gpus, resource.inventory.pci_devices)
    counts = pack(scores, [len(ids) for ids in free_ids], required, needed)
    return [
        device_id for ids, count in zip(free_ids, counts, strict=True) for device_id in ids[:count]
    ]


def _replicas(
    devices: Sequence[Device], free: dict[str, list[str]], chosen: Sequence[str], needed: int
) -> list[str]:
    """Chooses replicas one at a time, each from the device with the fewest replicas in use.

    A pool that packs takes them from the device with the most in use. Ties go to the device that
    this container has the fewest of, and then to a partition of the GPU with the fewest left.
    """
    picked = Counter(map(hardware_id_of, chosen))
    devices = [device for device in devices if device.id in free]
    left_on_gpu = Counter(device.gpu_id for device in devices)

    def rank(position: int) -> tuple[int, int, int, int]:
        device = devices[position]
        taken = (device.config.replicas if device.config else 1) - len(free[device.id])
        return (
            -taken if device.is_packed else taken,
            picked[device.id],
            left_on_gpu[device.gpu_id],
            position,
        )

    queue = sorted(map(rank, range(len(devices))))
    replicas: list[str] = []
    while queue and len(replicas) < needed:
        device = devices[position := heapq.heappop(queue)[-1]]
        replicas.append(free[device.id].pop(0))
        picked[device.id] += 1
        if free[device.id]:
            heapq.heappush(queue, rank(position))
    return replicas
