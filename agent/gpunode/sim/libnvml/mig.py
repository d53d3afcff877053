"""The functions that make and destroy MIG's instances."""

import time
from ctypes import POINTER, c_uint, c_void_p, cast
from dataclasses import replace
from typing import Any

import pynvml

from gpunode.sim.libnvml.exports import OUT, SLICE_STEP, Device, export, supported
from gpunode.sim.libnvml.health import HealthFunctions
from gpunode.sim.mig import (
    KINDS,
    Division,
    GpuInstance,
    as_fitted,
    compute_kind_of,
    compute_kinds,
    memory_mib,
    new_device,
)
from gpunode.sim.profile import SimulatedGpu
from gpunode.vendors.nvidia.nvml.report import FABRIC_IN_PROGRESS, FABRIC_NOT_STARTED

# On real GPUs too, a profile's ID is not the number by which it is asked for.
FIRST_PROFILE_ID = 100
PLACES = POINTER(pynvml.c_nvmlGpuInstancePlacement_t)
# pynvml gives each kind of handle a type of its own.
HANDLES = c_void_p


class MigFunctions(HealthFunctions):
    """A handle's digits are a GPU's position, an instance's ID and a compute instance's."""

    @export(Device, OUT, OUT)
    def nvmlDeviceGetMigMode(self, gpu: SimulatedGpu, current: Any, pending: Any) -> None:
        current[0] = supported(gpu.structure.mig_mode)
        pending[0] = self._division(self.position_of(gpu)).will_be_enabled

    @export(Device, c_uint, OUT)
    def nvmlDeviceSetMigMode(self, gpu: SimulatedGpu, mode: int, activation: Any) -> None:
        supported(gpu.structure.mig_mode)
        division = self._division(self.position_of(gpu))
        _require(not division.instances, pynvml.NVML_ERROR_IN_USE)
        is_held = self._host.faults.effect_on("reset", division.gpu) is not None
        activation[0] = pynvml.NVML_ERROR_IN_USE if is_held else 0
        is_enabled = division.is_enabled if is_held else bool(mode)
        if is_enabled != division.is_enabled:
            registered_at = time.monotonic() + self._host.faults.registration_seconds
            division = replace(division, registered_at=registered_at)
        self._store(replace(division, is_enabled=is_enabled, will_be_enabled=bool(mode)))

    @export(Device, c_uint, POINTER(pynvml.c_nvmlGpuInstanceProfileInfo_t))
    def nvmlDeviceGetGpuInstanceProfileInfo(self, gpu: SimulatedGpu, kind: int, out: Any) -> None:
        info, known = out.contents, supported(KINDS.get(kind) if gpu.structure.mig_mode else None)
        info.id, info.memorySizeMB = FIRST_PROFILE_ID + kind, memory_mib(gpu, kind)
        info.sliceCount, info.instanceCount = known.slices, known.limit

    @export(Device, c_uint, PLACES, OUT)
    def nvmlDeviceGetGpuInstancePossiblePlacements_v2(
        self, _gpu: SimulatedGpu, profile: int, out: Any, count: Any
    ) -> None:
        kind = KINDS[profile - FIRST_PROFILE_ID]
        _fill(out, count, [(start, kind.eighths) for start in kind.starts])

    @export(Device, c_uint, HANDLES, OUT)
    def nvmlDeviceGetGpuInstances(
        self, gpu: SimulatedGpu, profile: int, out: Any, count: Any
    ) -> None:
        division = self._division(self.position_of(gpu))
        own = (each for each in division.instances if FIRST_PROFILE_ID + each.kind == profile)
        _fill(_handles(out), count, [_handle(division.gpu, each.id) for each in own])

    @export(Device, c_uint, HANDLES)
    def nvmlDeviceGetGpuInstanceById(self, gpu: SimulatedGpu, instance: int, out: Any) -> None:
        _handles(out)[0] = _handle(self.position_of(gpu), instance)

    @export(c_void_p, POINTER(pynvml.c_nvmlGpuInstanceInfo_t))
    def nvmlGpuInstanceGetInfo(self, handle: int, out: Any) -> None:
        instance = self._find(handle)[1]
        out.contents.id, out.contents.profileId = instance.id, FIRST_PROFILE_ID + instance.kind
        out.contents.placement = instance.start, len(instance.span)

    @export(Device, c_uint, PLACES, HANDLES)
    def nvmlDeviceCreateGpuInstanceWithPlacement(
        self, gpu: SimulatedGpu, profile: int, spot: Any, out: Any
    ) -> None:
        division, kind = self._division(self.position_of(gpu)), profile - FIRST_PROFILE_ID
        new = GpuInstance(1 + spot.contents.start, kind, spot.contents.start)
        fits = new.start in KINDS[kind].starts and spot.contents.size == len(new.span)
        _require(division.is_enabled and fits, pynvml.NVML_ERROR_INVALID_ARGUMENT)
        is_free = not any(each.span & new.span for each in division.instances)
        _require(is_free, pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES)
        if (state := gpu.telemetry.fabric_state) in (FABRIC_NOT_STARTED, FABRIC_IN_PROGRESS):
            division = replace(division, suspended_fabric_state=state)
        self._store(replace(division, instances=(*division.instances, new)))
        _handles(out)[0] = _handle(division.gpu, new.id)

    @export(c_void_p)
    def nvmlGpuInstanceDestroy(self, handle: int) -> None:
        division, instance = self._find(handle)
        _require(not instance.devices, pynvml.NVML_ERROR_IN_USE)
        if division.instances == (instance,):
            division = replace(division, suspended_fabric_state=None)
        self._exchange(division, instance)

    @export(c_void_p, c_uint, c_uint, POINTER(pynvml.c_nvmlComputeInstanceProfileInfo_t))
    def nvmlGpuInstanceGetComputeInstanceProfileInfo(
        self, handle: int, kind: int, _engines: int, out: Any
    ) -> None:
        division, instance = self._find(handle)
        info = out.contents
        known = supported(compute_kinds(self.gpus[division.gpu], instance).get(kind))
        info.id = FIRST_PROFILE_ID + kind
        info.sliceCount, info.multiprocessorCount = known

    @export(c_void_p, c_uint, HANDLES, OUT)
    def nvmlGpuInstanceGetComputeInstances(
        self, handle: int, profile: int, out: Any, count: Any
    ) -> None:
        division, instance = self._find(handle)
        kind = profile - FIRST_PROFILE_ID
        own = (each.compute_instance for each in instance.devices if compute_kind_of(each) == kind)
        _fill(_handles(out), count, [_handle(division.gpu, instance.id, each) for each in own])

    @export(c_void_p, c_uint, HANDLES)
    def nvmlGpuInstanceCreateComputeInstance(self, handle: int, profile: int, out: Any) -> None:
        division, instance = self._find(handle)
        gpu = self.gpus[division.gpu]
        offered = compute_kinds(gpu, instance)
        new = new_device(gpu, instance, supported(offered.get(profile - FIRST_PROFILE_ID)))
        devices = (*instance.devices, new)
        multiprocessors = max(kind.multiprocessors for kind in offered.values())
        fits = (
            sum(each.compute_slices for each in devices) <= new.gpu_slices
            and sum(each.multiprocessors for each in devices) <= multiprocessors
        )
        _require(fits, pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES)
        self._exchange(division, instance, replace(instance, devices=devices))
        _handles(out)[0] = _handle(division.gpu, instance.id, new.compute_instance)

    @export(c_void_p)
    def nvmlComputeInstanceDestroy(self, handle: int) -> None:
        division, instance = self._find(handle)
        is_idle = all(job.gpu != division.gpu for job in self._host.faults.jobs)
        _require(is_idle, pynvml.NVML_ERROR_IN_USE)
        left = (d for d in instance.devices if d.compute_instance != handle // SLICE_STEP**2)
        self._exchange(division, instance, replace(instance, devices=tuple(left)))

    def _division(self, position: int) -> Division:
        own = (each for each in self._host.faults.divisions if each.gpu == position)
        return next(own, None) or as_fitted(self.gpus[position], position)

    def _find(self, handle: int) -> tuple[Division, GpuInstance]:
        division = self._division(handle % SLICE_STEP - 1)
        own = [each for each in division.instances if each.id == handle // SLICE_STEP % SLICE_STEP]
        _require(bool(own), pynvml.NVML_ERROR_NOT_FOUND)
        return division, own[0]

    def _exchange(self, division: Division, old: GpuInstance, *new: GpuInstance) -> None:
        others = (each for each in division.instances if each != old)
        self._store(replace(division, instances=(*others, *new)))

    def _store(self, division: Division) -> None:
        faults = self._host.faults
        others = (each for each in faults.divisions if each.gpu != division.gpu)
        self._host.inject(replace(faults, divisions=(*others, division)))


def _handle(position: int, instance: int, compute_instance: int = 0) -> int:
    return position + 1 + SLICE_STEP * (instance + SLICE_STEP * compute_instance)


def _handles(address: int) -> Any:
    return cast(address, POINTER(c_void_p))


def _fill(array: Any, count: Any, values: list[Any]) -> None:
    count[0] = len(values)
    for position, value in enumerate(values):
        array[position] = value


def _require(condition: bool, error: int) -> None:
    if not condition:
        raise pynvml.NVMLError(error)
