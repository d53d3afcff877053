"""The simulated NVML functions that initialise the library, identify GPUs and read sensors."""

from ctypes import POINTER, c_int, c_uint, c_void_p
from typing import Any

import pynvml

from gpunode.sim.host import SimulatedHost
from gpunode.sim.libnvml.exports import (
    OUT,
    TEXT,
    Device,
    copy_text,
    export,
    fill_pci_info,
    require,
    supported,
)
from gpunode.sim.libnvml.meters import MeterFunctions
from gpunode.sim.profile import SimulatedGpu
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.nvml.report import MigDevice


class Nvml(MeterFunctions):
    """All simulated NVML functions, including those of the base classes."""

    def __init__(self, host: SimulatedHost) -> None:
        self._profile = host.profile
        super().__init__(host, self._profile.gpus)
        self.initialised = False
        # The profile position of the GPU at each NVML index, as found when NVML was initialised.
        self.listed: list[int] = []

    @export()
    def nvmlInit_v2(self) -> None:
        faults = self._host.faults
        require(self._host.root.exists(kernel.CONTROL_NODE), pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if faults.library_version not in (None, self._profile.driver_version):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
        unseen = (*faults.unlisted, *faults.removed)
        self.listed = [position for position in range(len(self.gpus)) if position not in unseen]
        self.initialised = True

    @export(c_uint)
    def nvmlInitWithFlags(self, _flags: int) -> None:
        self.nvmlInit_v2()

    @export(*TEXT)
    def nvmlSystemGetDriverVersion(self, buffer: int, size: int) -> None:
        copy_text(self._profile.driver_version, buffer, size)

    @export(POINTER(c_int))
    def nvmlSystemGetCudaDriverVersion(self, out: Any) -> None:
        out[0] = supported(self._profile.cuda_version)

    @export(OUT)
    def nvmlDeviceGetCount_v2(self, out: Any) -> None:
        out[0] = len(self.listed)

    @export(c_uint, c_void_p)
    def nvmlDeviceGetHandleByIndex_v2(self, index: int, out: int) -> None:
        require(index < len(self.listed), pynvml.NVML_ERROR_INVALID_ARGUMENT)
        c_void_p.from_address(out).value = self.listed[index] + 1

    @export(Device, *TEXT)
    def nvmlDeviceGetUUID(self, device: SimulatedGpu | MigDevice, buffer: int, size: int) -> None:
        copy_text((device if isinstance(device, MigDevice) else device.identity).uuid, buffer, size)

    @export(Device, *TEXT)
    def nvmlDeviceGetName(self, device: SimulatedGpu | MigDevice, buffer: int, size: int) -> None:
        copy_text((device if isinstance(device, MigDevice) else device.identity).name, buffer, size)

    @export(Device, *TEXT)
    def nvmlDeviceGetSerial(self, gpu: SimulatedGpu, buffer: int, size: int) -> None:
        copy_text(gpu.identity.serial, buffer, size)

    @export(Device, OUT)
    def nvmlDeviceGetMinorNumber(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = supported(gpu.identity.minor)

    @export(Device, POINTER(pynvml.nvmlPciInfo_t))
    def nvmlDeviceGetPciInfo_v3(self, gpu: SimulatedGpu, out: Any) -> None:
        fill_pci_info(out.contents, gpu.pci.address)
        out.contents.pciDeviceId = (gpu.pci.device_id or 0) << 16 | gpu.pci.vendor_id

    @export(Device, POINTER(pynvml.c_nvmlMemory_t))
    def nvmlDeviceGetMemoryInfo(self, device: SimulatedGpu | MigDevice, out: Any) -> None:
        memory = out.contents
        memory.total, memory.free = self._memory(device, "total"), self._memory(device, "free")
        memory.used = memory.total - memory.free

    @export(Device, POINTER(pynvml.c_nvmlMemory_v2_t))
    def nvmlDeviceGetMemoryInfo_v2(self, device: SimulatedGpu | MigDevice, out: Any) -> None:
        if out.contents.version != pynvml.nvmlMemory_v2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH)
        for part in ("total", "reserved", "free", "used"):
            setattr(out.contents, part, self._memory(device, part))

    @export(Device, c_uint, OUT)
    def nvmlDeviceGetTemperature(self, gpu: SimulatedGpu, sensor: int, out: Any) -> None:
        sensors = {pynvml.NVML_TEMPERATURE_GPU: gpu.telemetry.temperature_celsius}
        out[0] = supported(sensors.get(sensor))

    @export(Device, OUT)
    def nvmlDeviceGetPowerUsage(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = supported(gpu.telemetry.power_milliwatts)

    @export(Device, POINTER(pynvml.c_nvmlUtilization_t))
    def nvmlDeviceGetUtilizationRates(self, gpu: SimulatedGpu, out: Any) -> None:
        out.contents.gpu = supported(gpu.telemetry.gpu_utilization_percent)
        out.contents.memory = supported(gpu.telemetry.memory_utilization_percent)

    @export(Device, c_uint, OUT)
    def nvmlDeviceGetClockInfo(self, gpu: SimulatedGpu, clock: int, out: Any) -> None:
        clocks = {
            pynvml.NVML_CLOCK_SM: gpu.telemetry.sm_clock_mhz,
            pynvml.NVML_CLOCK_MEM: gpu.telemetry.memory_clock_mhz,
        }
        out[0] = supported(clocks.get(clock))

    @export(Device, OUT)
    def nvmlDeviceGetPersistenceMode(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = supported(gpu.telemetry.persistence_mode)

    def _memory(self, device: SimulatedGpu | MigDevice, part: str) -> int:
        name = f"memory_{part}_bytes"
        if isinstance(device, SimulatedGpu):
            return int(supported(getattr(device.telemetry, name)))
        meters = (g.meters.instances for g in self.gpus if device in g.structure.mig_devices)
        size = device.memory_mib << 20
        unused = {"memory_total_bytes": size, "memory_free_bytes": size}
        return int({**unused, **next(meters, {}).get(str(device.gpu_instance), {})}.get(name, 0))
