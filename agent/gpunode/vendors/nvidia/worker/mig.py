"""Reads and changes how GPUs are divided, in the worker."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_uint
from typing import Any

import pynvml

from gpunode.vendors.nvidia.mig.state import Instance, MigGpu, Shape
from gpunode.vendors.nvidia.nvml.report import MigDevice, awaits_fabric
from gpunode.vendors.nvidia.topology import profile_name
from gpunode.vendors.nvidia.worker.calls import FATAL, Calls, if_offered, pci_address
from gpunode.vendors.nvidia.worker.processes import read_processes
from gpunode.vendors.nvidia.worker.structure import SUFFIXES, read_structure
from gpunode.vendors.nvidia.worker.telemetry import read_newest_fabric

# More than any GPU has instances, or places for them.
ROOM = 64
FABRIC_POLL_INTERVAL = 0.25


def answer(steps: Sequence[dict[str, Any]], fabric_seconds: float | None) -> dict[str, Any]:
    """Returns each GPU's MIG state if there are no steps, and otherwise the GPUs left unfinished.

    If `fabric_seconds` is None, every GPU is treated as one that has no fabric.
    """
    needs_fabric = fabric_seconds is not None
    gpus = [_survey(index, needs_fabric) for index in range(pynvml.nvmlDeviceGetCount())]
    if not steps:
        return {"gpus": gpus}
    by_uuid = {gpu.uuid: gpu for gpu in gpus}
    failures: dict[str, str] = {}
    waiting: dict[str, list[Instance]] = {}
    for step in steps:
        with _noting_failure(uuid := step["uuid"], failures):
            _clear(by_uuid[uuid], step["is_enabled"])
            if step["instances"]:
                waiting[uuid] = [Instance(**each) for each in step["instances"]]

    # The wait is in this process because, without persistence mode, a GPU starts to register
    # anew whenever a process opens it.
    deadline = time.monotonic() + (fabric_seconds or 0)
    while True:
        for uuid in [*waiting]:
            with _noting_failure(uuid, failures):
                if not needs_fabric or _may_be_divided(by_uuid[uuid]):
                    _create(by_uuid[uuid], waiting.pop(uuid))
        waiting = {uuid: wanted for uuid, wanted in waiting.items() if uuid not in failures}
        if not waiting or time.monotonic() >= deadline:
            return {"failures": failures, "unjoined": [*waiting]}
        time.sleep(FABRIC_POLL_INTERVAL)


@contextlib.contextmanager
def _noting_failure(uuid: str, failures: dict[str, str]) -> Iterator[None]:
    """Records an error under the GPU's UUID, so that work on the other GPUs goes on."""
    try:
        yield
    except KeyError:
        failures[uuid] = "it no longer answers"
    except pynvml.NVMLError as error:
        failures[uuid] = str(error)


def _survey(index: int, needs_fabric: bool) -> MigGpu:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        pci = pynvml.nvmlDeviceGetPciInfo(handle)
        names = pynvml.nvmlDeviceGetUUID(handle), pci_address(pci) or ""
        identity = index, *names, pci.pciDeviceId, pci.pciSubSystemId
        if not (modes := if_offered(pynvml.nvmlDeviceGetMigMode, handle)):
            return MigGpu(*identity)
        shapes = tuple(_shapes(handle))
        fabric = read_newest_fabric(handle, Calls()) if needs_fabric else None
        instances = (
            Instance(shape.name, _start(each), tuple(size for size, _ in _computes(each)))
            for shape in (shapes if modes[0] else ())
            for each in _gpu_instances(handle, shape)
        )
        return MigGpu(
            *identity,
            is_enabled=bool(modes[0]),
            is_pending=modes[0] != modes[1],
            shapes=shapes,
            instances=tuple(instances),
            slice_ids=tuple(each.uuid for each in read_structure(handle).mig_devices),
            pids=tuple(each.pid for each in read_processes(handle)),
            fabric_state=getattr(fabric, "state", None),
            fabric_status=getattr(fabric, "status", None),
        )
    except pynvml.NVMLError as error:
        return MigGpu(index, failure=str(error))


def _clear(gpu: MigGpu, is_enabled: bool) -> None:
    """Destroys the GPU's instances, and sets its mode."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
    for shape in gpu.shapes if gpu.is_enabled else ():
        for each in _gpu_instances(handle, shape):
            _destroy_computes(each)
            pynvml.nvmlGpuInstanceDestroy(each)
    if gpu.is_enabled != is_enabled or gpu.is_pending:
        # Where it cannot take effect now, the next survey finds it pending.
        pynvml.nvmlDeviceSetMigMode(handle, int(is_enabled))


def _may_be_divided(gpu: MigGpu) -> bool:
    """Whether the GPU has joined its fabric, or has none.

    The first GPU instance suspends the GPU's registration with the fabric. If that has not
    completed by then, the GPU stays outside for as long as it has instances.
    """
    call = Calls()
    fabric = read_newest_fabric(pynvml.nvmlDeviceGetHandleByIndex(gpu.index), call)
    return not awaits_fabric(fabric.state, fabric.status) if fabric else not call.failed


def _create(gpu: MigGpu, instances: Sequence[Instance]) -> None:
    handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
    shapes = {shape.name: shape for shape in gpu.shapes}
    # Always in one order, since a slice's index may follow from when it was made.
    for wanted in sorted(instances, key=lambda each: (-shapes[each.shape].size, each.start)):
        shape = shapes[wanted.shape]
        spot = pynvml.c_nvmlGpuInstancePlacement_t(wanted.start, shape.size)
        made = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(handle, shape.id, byref(spot))
        _fill(made, wanted.computes)


def _fill(instance: Any, sizes: Sequence[int]) -> None:
    """Creates compute instances of these sizes, with the most multiprocessors that fit.

    A GPU instance may offer two profiles of one size. Only the larger uses all of an H100's
    1g.20gb, but fewer of those fit into a GPU instance that several compute instances share.
    """
    kinds = _compute_kinds(instance)
    choices = [[info for info in kinds if info.sliceCount == size] for size in sizes]
    if not all(choices):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    largest = [max(infos, key=lambda info: info.multiprocessorCount).id for infos in choices]
    plain = [infos[0].id for infos in choices]
    try:
        _create_computes(instance, largest)
    except pynvml.NVMLError as error:
        if largest == plain or error.value in FATAL:
            raise
        _destroy_computes(instance)
        _create_computes(instance, plain)


def _create_computes(instance: Any, profile_ids: Sequence[int]) -> None:
    for profile_id in profile_ids:
        pynvml.nvmlGpuInstanceCreateComputeInstance(instance, profile_id)


def _destroy_computes(instance: Any) -> None:
    for _, compute in [*_computes(instance)]:
        pynvml.nvmlComputeInstanceDestroy(compute)


def _shapes(handle: Any) -> Iterator[Shape]:
    memory = if_offered(pynvml.nvmlDeviceGetMemoryInfo, handle)
    for kind in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
        if info := if_offered(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, handle, kind, 1):
            sizes = info.sliceCount, info.sliceCount, info.memorySizeMB
            device = MigDevice("", 0, 0, *sizes, suffix=SUFFIXES.get(kind, ""))
            spots = if_offered(_spots, handle, info.id)
            if spots:
                name, starts = (
                    profile_name(device, memory and memory.total),
                    (s.start for s in spots),
                )
                yield Shape(name, info.id, info.instanceCount, spots[0].size, tuple(starts))


def _spots(handle: Any, shape_id: int) -> list[Any]:
    function = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
    return _listed(function, pynvml.c_nvmlGpuInstancePlacement_t, handle, shape_id)


def _gpu_instances(handle: Any, shape: Shape) -> list[Any]:
    return _listed(pynvml.nvmlDeviceGetGpuInstances, pynvml.c_nvmlGpuInstance_t, handle, shape.id)


def _start(instance: Any) -> int:
    return int(pynvml.nvmlGpuInstanceGetInfo(instance).placement.start)


def _compute_kinds(instance: Any) -> list[Any]:
    """The compute instance profiles that a GPU instance offers. The plain ones come first."""
    function, engines = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo, 0
    kinds = range(pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
    return [info for kind in kinds if (info := if_offered(function, instance, kind, engines, 1))]


def _computes(instance: Any) -> Iterator[tuple[int, Any]]:
    """The size and the handle of each, the largest first."""
    function, kind = pynvml.nvmlGpuInstanceGetComputeInstances, pynvml.c_nvmlComputeInstance_t
    for info in sorted(_compute_kinds(instance), key=lambda info: -info.sliceCount):
        yield from ((info.sliceCount, each) for each in _listed(function, kind, instance, info.id))


def _listed(function: Callable[..., None], kind: Any, *arguments: Any) -> list[Any]:
    array, count = (kind * ROOM)(), c_uint(ROOM)
    function(*arguments, array, byref(count))
    return list(array[: count.value])
