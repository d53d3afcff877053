"""The functions that tell how a GPU is built, divided and linked."""

from ctypes import POINTER, c_int, c_uint, c_void_p
from typing import Any

import pynvml

from gpunode.sim.libnvml.exports import OUT, SLICE_STEP, Device, export, fill_pci_info, supported
from gpunode.sim.libnvml.mig import MigFunctions
from gpunode.sim.profile import SimulatedGpu
from gpunode.vendors.nvidia.nvml.report import MigDevice

MAX_MIG_DEVICES = 7


class StructureFunctions(MigFunctions):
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
        c_void_p.from_address(out).value = self.position_of(gpu) + 1 + SLICE_STEP * (index + 1)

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


def mig_device(gpu: SimulatedGpu, index: int) -> MigDevice:
    for device in gpu.structure.mig_devices:
        if device.index == index:
            return device
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
