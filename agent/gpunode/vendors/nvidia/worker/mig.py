"""Reads and changes the GPUs' MIG configuration, on behalf of the `mig` package."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_uint
from typing import Any

import pynvml

from gpunode.vendors.nvidia.mig.state import GpuInstance, GpuInstanceProfile, MigGpu
from gpunode.vendors.nvidia.nvml.report import MigDevice, awaits_fabric
from gpunode.vendors.nvidia.topology import profile_name
from gpunode.vendors.nvidia.worker.calls import FATAL, OptionalCalls, if_supported, pci_address
from gpunode.vendors.nvidia.worker.processes import read_processes
from gpunode.vendors.nvidia.worker.structure import SUFFIXES, read_structure
from gpunode.vendors.nvidia.worker.telemetry import read_newest_fabric

# No GPU has this many instances or placements.
MAX_LIST_LENGTH = 64
FABRIC_POLL_INTERVAL = 0.25


def handle_request(steps: Sequence[dict[str, Any]], fabric_seconds: float | None) -> dict[str, Any]:
    """Applies the steps and returns the GPUs that failed or did not join the fabric in time.

    With no steps, it returns each GPU's MIG state instead. `fabric_seconds` is how long to wait for
    GPUs to join their fabric. If it is None, every GPU is treated as having no fabric.
    """
    needs_fabric = fabric_seconds is not None
    gpus = [_read_gpu(index, needs_fabric) for index in range(pynvml.nvmlDeviceGetCount())]
    if not steps:
        return {"gpus": gpus}
    by_uuid = {gpu.uuid: gpu for gpu in gpus}
    failures: dict[str, str] = {}
    waiting: dict[str, list[GpuInstance]] = {}
    for step in steps:
        with _recording_failure(uuid := step["uuid"], failures):
            _clear(by_uuid[uuid], step["is_enabled"])
            if step["instances"]:
                waiting[uuid] = [GpuInstance(**fields) for fields in step["instances"]]

    # The wait must happen in this process. Without persistence mode, a GPU starts its fabric
    # registration again whenever a process opens it.
    deadline = time.monotonic() + (fabric_seconds or 0)
    while True:
        for uuid in [*waiting]:
            with _recording_failure(uuid, failures):
                if not needs_fabric or _may_create_instances(by_uuid[uuid]):
                    _create_gpu_instances(by_uuid[uuid], waiting.pop(uuid))
        waiting = {uuid: wanted for uuid, wanted in waiting.items() if uuid not in failures}
        if not waiting or time.monotonic() >= deadline:
            return {"failures": failures, "unjoined": [*waiting]}
        time.sleep(FABRIC_POLL_INTERVAL)


@contextlib.contextmanager
def _recording_failure(uuid: str, failures: dict[str, str]) -> Iterator[None]:
    """Records an error under the GPU's UUID, so that work on the other GPUs continues."""
    try:
        yield
    except KeyError:
        failures[uuid] = "it has stopped responding to NVML"
    except pynvml.NVMLError as error:
        failures[uuid] = str(error)


def _read_gpu(index: int, needs_fabric: bool) -> MigGpu:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        pci = pynvml.nvmlDeviceGetPciInfo(handle)
        names = pynvml.nvmlDeviceGetUUID(handle), pci_address(pci) or ""
        identity = index, *names, pci.pciDeviceId, pci.pciSubSystemId
        if not (modes := if_supported(pynvml.nvmlDeviceGetMigMode, handle)):
            return MigGpu(*identity)
        shapes = tuple(_gpu_instance_profiles(handle))
        fabric = read_newest_fabric(handle, OptionalCalls()) if needs_fabric else None
        instances = (
            GpuInstance(
                shape.name,
                _placement_start(instance),
                tuple(size for size, _ in _compute_instances(instance)),
            )
            for shape in (shapes if modes[0] else ())
            for instance in _gpu_instances(handle, shape)
        )
        return MigGpu(
            *identity,
            is_enabled=bool(modes[0]),
            is_pending=modes[0] != modes[1],
            profiles=shapes,
            instances=tuple(instances),
            mig_device_uuids=tuple(device.uuid for device in read_structure(handle).mig_devices),
            pids=tuple(process.pid for process in read_processes(handle)),
            fabric_state=getattr(fabric, "state", None),
            fabric_status=getattr(fabric, "status", None),
        )
    except pynvml.NVMLError as error:
        return MigGpu(index, failure=str(error))


def _clear(gpu: MigGpu, is_enabled: bool) -> None:
    """Destroys the GPU's instances, and sets its MIG mode."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
    for shape in gpu.profiles if gpu.is_enabled else ():
        for instance in _gpu_instances(handle, shape):
            _destroy_compute_instances(instance)
            pynvml.nvmlGpuInstanceDestroy(instance)
    if gpu.is_enabled != is_enabled or gpu.is_pending:
        # If the mode cannot change at once, the next read reports it as pending.
        pynvml.nvmlDeviceSetMigMode(handle, int(is_enabled))


def _may_create_instances(gpu: MigGpu) -> bool:
    """Returns whether the GPU has joined its fabric, or has none.

    The first GPU instance suspends the GPU's registration with the fabric. If that has not
    completed by then, the GPU cannot join for as long as it has instances.
    """
    call = OptionalCalls()
    fabric = read_newest_fabric(pynvml.nvmlDeviceGetHandleByIndex(gpu.index), call)
    return not awaits_fabric(fabric.state, fabric.status) if fabric else not call.failed


def _create_gpu_instances(gpu: MigGpu, instances: Sequence[GpuInstance]) -> None:
    handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
    shapes = {shape.name: shape for shape in gpu.profiles}
    # The order is fixed, because a MIG device's index may depend on when it was created.
    for wanted in sorted(instances, key=lambda new: (-shapes[new.shape].size, new.start)):
        shape = shapes[wanted.shape]
        placement = pynvml.c_nvmlGpuInstancePlacement_t(wanted.start, shape.size)
        created = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(
            handle, shape.id, byref(placement)
        )
        _add_compute_instances(created, wanted.computes)


def _add_compute_instances(instance: Any, sizes: Sequence[int]) -> None:
    """Creates compute instances of these sizes, with the most multiprocessors that fit.

    A GPU instance may support two profiles of one size. Only the larger one uses all of an H100's
    1g.20gb, but fewer of those fit into a GPU instance that several compute instances share.
    """
    profiles = _compute_profiles(instance)
    choices = [[info for info in profiles if info.sliceCount == size] for size in sizes]
    if not all(choices):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    largest = [max(infos, key=lambda info: info.multiprocessorCount).id for infos in choices]
    basic = [infos[0].id for infos in choices]
    try:
        _create_compute_instances(instance, largest)
    except pynvml.NVMLError as error:
        if largest == basic or error.value in FATAL:
            raise
        _destroy_compute_instances(instance)
        _create_compute_instances(instance, basic)


def _create_compute_instances(instance: Any, profile_ids: Sequence[int]) -> None:
    for profile_id in profile_ids:
        pynvml.nvmlGpuInstanceCreateComputeInstance(instance, profile_id)


def _destroy_compute_instances(instance: Any) -> None:
    for _, compute in [*_compute_instances(instance)]:
        pynvml.nvmlComputeInstanceDestroy(compute)


def _gpu_instance_profiles(handle: Any) -> Iterator[GpuInstanceProfile]:
    memory = if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
    for kind in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
        if info := if_supported(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, handle, kind, 1):
            sizes = info.sliceCount, info.sliceCount, info.memorySizeMB
            device = MigDevice("", 0, 0, *sizes, suffix=SUFFIXES.get(kind, ""))
            if placements := if_supported(_placements, handle, info.id):
                name = profile_name(device, memory and memory.total)
                starts = tuple(placement.start for placement in placements)
                yield GpuInstanceProfile(
                    name, info.id, info.instanceCount, placements[0].size, starts
                )


def _placements(handle: Any, profile_id: int) -> list[Any]:
    function = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
    return _read_list(function, pynvml.c_nvmlGpuInstancePlacement_t, handle, profile_id)


def _gpu_instances(handle: Any, shape: GpuInstanceProfile) -> list[Any]:
    return _read_list(
        pynvml.nvmlDeviceGetGpuInstances, pynvml.c_nvmlGpuInstance_t, handle, shape.id
    )


def _placement_start(instance: Any) -> int:
    return int(pynvml.nvmlGpuInstanceGetInfo(instance).placement.start)


def _compute_profiles(instance: Any) -> list[Any]:
    """Returns the compute instance profiles of a GPU instance, with the basic ones first."""
    function, engines = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo, 0
    kinds = range(pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
    return [info for kind in kinds if (info := if_supported(function, instance, kind, engines, 1))]


def _compute_instances(instance: Any) -> Iterator[tuple[int, Any]]:
    """Yields the size and the handle of each compute instance, from the largest down."""
    function, item_type = pynvml.nvmlGpuInstanceGetComputeInstances, pynvml.c_nvmlComputeInstance_t
    for info in sorted(_compute_profiles(instance), key=lambda info: -info.sliceCount):
        for handle in _read_list(function, item_type, instance, info.id):
            yield info.sliceCount, handle


def _read_list(function: Callable[..., None], item_type: Any, *arguments: Any) -> list[Any]:
    """Calls an NVML function that fills an array and a count, and returns the items."""
    array, count = (item_type * MAX_LIST_LENGTH)(), c_uint(MAX_LIST_LENGTH)
    function(*arguments, array, byref(count))
    return list(array[: count.value])
