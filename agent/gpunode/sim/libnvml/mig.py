"""The simulated NVML functions that read and change MIG, and that report a GPU's structure."""

import time
from ctypes import POINTER, c_int, c_uint, c_void_p, cast
from dataclasses import replace
from typing import Any

import pynvml

from gpunode.sim.libnvml.exports import (
    HANDLE_BASE,
    OUT,
    Device,
    export,
    fill_pci_info,
    require,
    supported,
)
from gpunode.sim.libnvml.health import HealthFunctions
from gpunode.sim.mig import (
    KINDS,
    GpuInstance,
    MigState,
    compute_kind_of,
    compute_kinds,
    initial_mig_state,
    memory_mib,
    new_device,
)
from gpunode.sim.profile import SimulatedGpu
from gpunode.vendors.nvidia.nvml.report import FABRIC_IN_PROGRESS, FABRIC_NOT_STARTED, MigDevice

# As on real GPUs, the ID of a MIG profile differs from the number used to query it.
FIRST_PROFILE_ID = 100
MAX_MIG_DEVICES = 7
PLACES = POINTER(pynvml.c_nvmlGpuInstancePlacement_t)
# pynvml has a separate type for each kind of handle, so they are all received as plain pointers.
HANDLES = c_void_p


class MigFunctions(HealthFunctions):
    """The MIG functions. `_handle` packs a GPU's position and two instance IDs into a handle."""

    @export(Device, OUT, OUT)
    def nvmlDeviceGetMigMode(self, gpu: SimulatedGpu, current: Any, pending: Any) -> None:
        current[0] = supported(gpu.structure.mig_mode)
        pending[0] = self._mig_state(self.position_of(gpu)).will_be_enabled

    @export(Device, c_uint, OUT)
    def nvmlDeviceSetMigMode(self, gpu: SimulatedGpu, mode: int, activation: Any) -> None:
        supported(gpu.structure.mig_mode)
        mig = self._mig_state(self.position_of(gpu))
        require(not mig.instances, pynvml.NVML_ERROR_IN_USE)
        is_in_use = self._host.faults.effect_on("reset", mig.gpu) is not None
        activation[0] = pynvml.NVML_ERROR_IN_USE if is_in_use else 0
        is_enabled = mig.is_enabled if is_in_use else bool(mode)
        if is_enabled != mig.is_enabled:
            registered_at = time.monotonic() + self._host.faults.registration_seconds
            mig = replace(mig, registered_at=registered_at)
        self._store(replace(mig, is_enabled=is_enabled, will_be_enabled=bool(mode)))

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
        mig = self._mig_state(self.position_of(gpu))
        ids = (gi.id for gi in mig.instances if FIRST_PROFILE_ID + gi.kind == profile)
        _fill(_handles(out), count, [_handle(mig.gpu, number) for number in ids])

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
        self, gpu: SimulatedGpu, profile: int, placement: Any, out: Any
    ) -> None:
        mig, kind = self._mig_state(self.position_of(gpu)), profile - FIRST_PROFILE_ID
        new = GpuInstance(1 + placement.contents.start, kind, placement.contents.start)
        fits = new.start in KINDS[kind].starts and placement.contents.size == len(new.span)
        require(mig.is_enabled and fits, pynvml.NVML_ERROR_INVALID_ARGUMENT)
        is_free = not any(existing.span & new.span for existing in mig.instances)
        require(is_free, pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES)
        if (state := gpu.telemetry.fabric_state) in (FABRIC_NOT_STARTED, FABRIC_IN_PROGRESS):
            mig = replace(mig, suspended_fabric_state=state)
        self._store(replace(mig, instances=(*mig.instances, new)))
        _handles(out)[0] = _handle(mig.gpu, new.id)

    @export(c_void_p)
    def nvmlGpuInstanceDestroy(self, handle: int) -> None:
        mig, instance = self._find(handle)
        require(not instance.devices, pynvml.NVML_ERROR_IN_USE)
        if mig.instances == (instance,):
            mig = replace(mig, suspended_fabric_state=None)
        self._replace_instance(mig, instance)

    @export(c_void_p, c_uint, c_uint, POINTER(pynvml.c_nvmlComputeInstanceProfileInfo_t))
    def nvmlGpuInstanceGetComputeInstanceProfileInfo(
        self, handle: int, kind: int, _engines: int, out: Any
    ) -> None:
        mig, instance = self._find(handle)
        info = out.contents
        known = supported(compute_kinds(self.gpus[mig.gpu], instance).get(kind))
        info.id = FIRST_PROFILE_ID + kind
        info.sliceCount, info.multiprocessorCount = known

    @export(c_void_p, c_uint, HANDLES, OUT)
    def nvmlGpuInstanceGetComputeInstances(
        self, handle: int, profile: int, out: Any, count: Any
    ) -> None:
        mig, instance = self._find(handle)
        kind = profile - FIRST_PROFILE_ID
        own = (ci.compute_instance for ci in instance.devices if compute_kind_of(ci) == kind)
        _fill(_handles(out), count, [_handle(mig.gpu, instance.id, number) for number in own])

    @export(c_void_p, c_uint, HANDLES)
    def nvmlGpuInstanceCreateComputeInstance(self, handle: int, profile: int, out: Any) -> None:
        mig, instance = self._find(handle)
        gpu = self.gpus[mig.gpu]
        available = compute_kinds(gpu, instance)
        new = new_device(gpu, instance, supported(available.get(profile - FIRST_PROFILE_ID)))
        devices = (*instance.devices, new)
        multiprocessors = max(kind.multiprocessors for kind in available.values())
        fits = (
            sum(device.compute_slices for device in devices) <= new.gpu_slices
            and sum(device.multiprocessors for device in devices) <= multiprocessors
        )
        require(fits, pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES)
        self._replace_instance(mig, instance, replace(instance, devices=devices))
        _handles(out)[0] = _handle(mig.gpu, instance.id, new.compute_instance)

    @export(c_void_p)
    def nvmlComputeInstanceDestroy(self, handle: int) -> None:
        mig, instance = self._find(handle)
        is_idle = all(job.gpu != mig.gpu for job in self._host.faults.jobs)
        require(is_idle, pynvml.NVML_ERROR_IN_USE)
        left = (d for d in instance.devices if d.compute_instance != handle // HANDLE_BASE**2)
        self._replace_instance(mig, instance, replace(instance, devices=tuple(left)))

    @export(Device, POINTER(c_int), POINTER(c_int))
    def nvmlDeviceGetCudaComputeCapability(self, gpu: SimulatedGpu, major: Any, minor: Any) -> None:
        major[0], minor[0] = map(int, supported(gpu.structure.compute_capability).split("."))

    @export(Device, c_uint, POINTER(pynvml.nvmlPciInfo_t))
    def nvmlDeviceGetNvLinkRemotePciInfo_v2(self, gpu: SimulatedGpu, link: int, out: Any) -> None:
        fill_pci_info(
            out.contents, supported(dict(enumerate(gpu.structure.nvlink_peers)).get(link))
        )

    @export(Device, OUT)
    def nvmlDeviceGetMaxMigDeviceCount(self, _gpu: SimulatedGpu, out: Any) -> None:
        out[0] = MAX_MIG_DEVICES

    @export(Device, c_uint, c_void_p)
    def nvmlDeviceGetMigDeviceHandleByIndex(self, gpu: SimulatedGpu, index: int, out: int) -> None:
        mig_device(gpu, index)
        c_void_p.from_address(out).value = self.position_of(gpu) + 1 + HANDLE_BASE * (index + 1)

    @export(Device, OUT)
    def nvmlDeviceGetGpuInstanceId(self, device: MigDevice, out: Any) -> None:
        out[0] = device.gpu_instance

    @export(Device, OUT)
    def nvmlDeviceGetComputeInstanceId(self, device: MigDevice, out: Any) -> None:
        out[0] = device.compute_instance

    @export(Device, POINTER(pynvml.c_nvmlDeviceAttributes))
    def nvmlDeviceGetAttributes_v2(self, device: MigDevice, out: Any) -> None:
        out[0] = pynvml.c_nvmlDeviceAttributes(
            multiprocessorCount=device.multiprocessors,
            sharedCopyEngineCount=device.copy_engines,
            sharedDecoderCount=device.decoders,
            sharedEncoderCount=device.encoders,
            sharedJpegCount=device.jpeg_engines,
            sharedOfaCount=device.ofa_engines,
            gpuInstanceSliceCount=device.gpu_slices,
            computeInstanceSliceCount=device.compute_slices,
            memorySizeMB=device.memory_mib,
        )

    def _mig_state(self, position: int) -> MigState:
        own = (mig for mig in self._host.faults.divisions if mig.gpu == position)
        return next(own, None) or initial_mig_state(self.gpus[position], position)

    def _find(self, handle: int) -> tuple[MigState, GpuInstance]:
        mig = self._mig_state(handle % HANDLE_BASE - 1)
        own = [gi for gi in mig.instances if gi.id == handle // HANDLE_BASE % HANDLE_BASE]
        require(bool(own), pynvml.NVML_ERROR_NOT_FOUND)
        return mig, own[0]

    def _replace_instance(self, mig: MigState, old: GpuInstance, *new: GpuInstance) -> None:
        others = (existing for existing in mig.instances if existing != old)
        self._store(replace(mig, instances=(*others, *new)))

    def _store(self, mig: MigState) -> None:
        faults = self._host.faults
        others = (state for state in faults.divisions if state.gpu != mig.gpu)
        self._host.inject(replace(faults, divisions=(*others, mig)))


def _handle(position: int, instance: int, compute_instance: int = 0) -> int:
    return position + 1 + HANDLE_BASE * (instance + HANDLE_BASE * compute_instance)


def _handles(address: int) -> Any:
    return cast(address, POINTER(c_void_p))


def _fill(array: Any, count: Any, values: list[Any]) -> None:
    count[0] = len(values)
    for position, value in enumerate(values):
        array[position] = value


def mig_device(gpu: SimulatedGpu, index: int) -> MigDevice:
    for device in gpu.structure.mig_devices:
        if device.index == index:
            return device
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
