"""Stands in for libnvidia-ml.so.1.

Its functions are real C function pointers, so pynvml's wrappers, structs and errors all run.
"""

import ctypes
import os
import signal
import time
import traceback
from collections.abc import Callable
from ctypes import POINTER, c_int, c_uint, c_void_p
from typing import Any, TypeVar

import pynvml

from gpunode.hardware.nvidia import kernel
from gpunode.sim.faults import CRASH, HANG
from gpunode.sim.host import SimulatedHost
from gpunode.sim.profile import SimulatedGpu

T = TypeVar("T")
Function = Callable[..., None]


class Device(c_void_p):
    """A device handle: the GPU's index plus one, since zero would be a null pointer."""


TEXT = (c_void_p, c_uint)
OUT = POINTER(c_uint)
SIGNATURES: dict[str, tuple[Any, ...]] = {}


def export(*argument_types: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        SIGNATURES[function.__name__] = argument_types
        return function

    return register


class Library:
    """What `ctypes.CDLL` would return: an object whose attributes are C functions."""

    def __init__(self, host: SimulatedHost) -> None:
        self._host = host
        self._nvml = Nvml(host)
        self._error_text = ctypes.create_string_buffer(64)
        self.nvmlErrorString = ctypes.CFUNCTYPE(c_void_p, c_int)(self._describe_error)

    def __getattr__(self, name: str) -> Any:
        is_exported = self._host.faults.effect_on(name, None) != "FUNCTION_NOT_FOUND"
        if name not in SIGNATURES or not is_exported:
            raise AttributeError(f"undefined symbol: {name}")
        prototype = ctypes.CFUNCTYPE(c_int, *SIGNATURES[name])
        return prototype(lambda *arguments: self._call(name, list(arguments)))

    def _call(self, name: str, arguments: list[Any]) -> int:
        try:
            if not self._nvml.initialised and not name.startswith("nvmlInit"):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
            index = None
            if arguments and isinstance(arguments[0], Device):
                index = (arguments[0].value or 0) - 1
                arguments[0] = self._nvml.gpus[index]
            elif "ByIndex" in name:
                index = arguments[0]
            self._suffer_faults(name, index)
            getattr(self._nvml, name)(*arguments)
        except pynvml.NVMLError as error:
            return int(error.value)
        except Exception:
            # ctypes would swallow it and hand the caller an undefined result.
            traceback.print_exc()
            os._exit(1)
        return 0

    def _suffer_faults(self, name: str, index: int | None) -> None:
        while (effect := (faults := self._host.faults).effect_on(name, index)) == HANG:
            time.sleep(0.05)
        if not faults.module_loaded:
            effect = "DRIVER_NOT_LOADED"
        if effect == CRASH:
            os.kill(os.getpid(), signal.SIGKILL)
        if effect:
            raise pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{effect}"))

    def _describe_error(self, code: int) -> int:
        self._error_text.value = f"Simulated error {code}".encode()
        return ctypes.addressof(self._error_text)


class Nvml:
    """The library's functions. Each fills its arguments in, or raises the error to return."""

    def __init__(self, host: SimulatedHost) -> None:
        self._root = host.root
        self._profile = host.profile
        self.gpus = self._profile.gpus
        self.initialised = False

    @export()
    def nvmlInit_v2(self) -> None:
        if not self._root.exists(kernel.CONTROL_NODE):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        self.initialised = True

    @export(c_uint)
    def nvmlInitWithFlags(self, _flags: int) -> None:
        self.nvmlInit_v2()

    @export(*TEXT)
    def nvmlSystemGetDriverVersion(self, buffer: int, size: int) -> None:
        _copy_text(self._profile.driver_version, buffer, size)

    @export(POINTER(c_int))
    def nvmlSystemGetCudaDriverVersion(self, out: Any) -> None:
        out[0] = _supported(self._profile.cuda_version)

    @export(OUT)
    def nvmlDeviceGetCount_v2(self, out: Any) -> None:
        out[0] = len(self.gpus)

    @export(c_uint, c_void_p)
    def nvmlDeviceGetHandleByIndex_v2(self, index: int, out: int) -> None:
        if index >= len(self.gpus):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        c_void_p.from_address(out).value = index + 1

    @export(Device, *TEXT)
    def nvmlDeviceGetUUID(self, gpu: SimulatedGpu, buffer: int, size: int) -> None:
        _copy_text(gpu.identity.uuid, buffer, size)

    @export(Device, *TEXT)
    def nvmlDeviceGetName(self, gpu: SimulatedGpu, buffer: int, size: int) -> None:
        _copy_text(gpu.identity.name, buffer, size)

    @export(Device, *TEXT)
    def nvmlDeviceGetSerial(self, gpu: SimulatedGpu, buffer: int, size: int) -> None:
        _copy_text(gpu.identity.serial, buffer, size)

    @export(Device, OUT)
    def nvmlDeviceGetMinorNumber(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = _supported(gpu.identity.minor)

    @export(Device, POINTER(pynvml.nvmlPciInfo_t))
    def nvmlDeviceGetPciInfo_v3(self, gpu: SimulatedGpu, out: Any) -> None:
        domain, bus, slot = gpu.pci.address.split(":")
        info = out.contents
        info.busId = f"{domain:0>8}:{bus}:{slot}".upper()
        info.domain, info.bus, info.device = (int(part, 16) for part in (domain, bus, slot[:2]))
        info.pciDeviceId = (gpu.pci.device_id or 0) << 16 | gpu.pci.vendor_id

    @export(Device, POINTER(pynvml.c_nvmlMemory_t))
    def nvmlDeviceGetMemoryInfo(self, gpu: SimulatedGpu, out: Any) -> None:
        memory = out.contents
        memory.total = _supported(gpu.telemetry.memory_total_bytes)
        memory.free = _supported(gpu.telemetry.memory_free_bytes)
        memory.used = memory.total - memory.free

    @export(Device, POINTER(pynvml.c_nvmlMemory_v2_t))
    def nvmlDeviceGetMemoryInfo_v2(self, gpu: SimulatedGpu, out: Any) -> None:
        memory = out.contents
        if memory.version != pynvml.nvmlMemory_v2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH)
        memory.total = _supported(gpu.telemetry.memory_total_bytes)
        memory.reserved = _supported(gpu.telemetry.memory_reserved_bytes)
        memory.free = _supported(gpu.telemetry.memory_free_bytes)
        memory.used = _supported(gpu.telemetry.memory_used_bytes)

    @export(Device, c_uint, OUT)
    def nvmlDeviceGetTemperature(self, gpu: SimulatedGpu, sensor: int, out: Any) -> None:
        sensors = {pynvml.NVML_TEMPERATURE_GPU: gpu.telemetry.temperature_celsius}
        out[0] = _supported(sensors.get(sensor))

    @export(Device, OUT)
    def nvmlDeviceGetPowerUsage(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = _supported(gpu.telemetry.power_milliwatts)

    @export(Device, POINTER(pynvml.c_nvmlUtilization_t))
    def nvmlDeviceGetUtilizationRates(self, gpu: SimulatedGpu, out: Any) -> None:
        out.contents.gpu = _supported(gpu.telemetry.gpu_utilization_percent)
        out.contents.memory = _supported(gpu.telemetry.memory_utilization_percent)

    @export(Device, c_uint, OUT)
    def nvmlDeviceGetClockInfo(self, gpu: SimulatedGpu, clock: int, out: Any) -> None:
        clocks = {
            pynvml.NVML_CLOCK_SM: gpu.telemetry.sm_clock_mhz,
            pynvml.NVML_CLOCK_MEM: gpu.telemetry.memory_clock_mhz,
        }
        out[0] = _supported(clocks.get(clock))

    @export(Device, OUT)
    def nvmlDeviceGetPersistenceMode(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = _supported(gpu.telemetry.persistence_mode)

    @export(Device, POINTER(pynvml.c_nvmlGpuFabricInfo_t))
    def nvmlDeviceGetGpuFabricInfo(self, gpu: SimulatedGpu, out: Any) -> None:
        out.contents.state = _supported(gpu.telemetry.fabric_state)
        out.contents.status = gpu.telemetry.fabric_status or 0


def _supported(value: T | None) -> T:
    if value is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return value


def _copy_text(text: str | None, buffer: int, size: int) -> None:
    data = _supported(text).encode() + b"\0"
    if len(data) > size:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_INSUFFICIENT_SIZE)
    ctypes.memmove(buffer, data, len(data))
