"""The NVML worker: the only code that calls the driver, run as a child process."""

import ctypes
import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pynvml

from gpunode.base.root import Root
from gpunode.hardware.child import answer_questions
from gpunode.hardware.nvidia import kernel
from gpunode.hardware.nvidia.report import Failure, GpuReport, Identity, Report, Telemetry

# This GPU or driver does not offer the value, which says nothing about its health.
UNAVAILABLE = {
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NO_DATA,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
}
# The GPU is out of reach, whichever call says so.
FATAL = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_GPU_NOT_FOUND,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
    pynvml.NVML_ERROR_RESET_REQUIRED,
    pynvml.NVML_ERROR_UNINITIALIZED,
}


class Calls:
    """A round of optional calls. One broken sensor costs its value; all of them, the GPU."""

    def __init__(self) -> None:
        self._answered = False
        self._error: Exception | None = None

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            value = function(*arguments)
        except UnicodeDecodeError:
            return None
        except pynvml.NVMLError as error:
            if error.value in FATAL:
                raise
            if error.value not in UNAVAILABLE:
                self._error = error
            return None
        self._answered = True
        return value

    def raise_if_all_failed(self) -> None:
        if self._error is not None and not self._answered:
            raise self._error


class Session:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._initialised = False
        self._identities: dict[int, Identity] = {}

    def report(self) -> Report:
        try:
            if not self._initialised:
                _initialise()
                self._initialised = True
            optional = Calls()
            return Report(
                driver_version=optional(pynvml.nvmlSystemGetDriverVersion)
                or kernel.module_version(self._root),
                cuda_version=optional(pynvml.nvmlSystemGetCudaDriverVersion),
                gpus=tuple(map(self._report_gpu, range(pynvml.nvmlDeviceGetCount()))),
            )
        except pynvml.NVMLError as error:
            return Report(failure=_failure(error))

    def _report_gpu(self, index: int) -> GpuReport:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            self._identities[index] = self._identify(handle, self._identities.get(index))
            return GpuReport(index, self._identities[index], _read_telemetry(handle))
        except pynvml.NVMLError as error:
            # A lost GPU no longer says who it is, so the answer from before stands in.
            return GpuReport(index, self._identities.get(index), failure=_failure(error))

    def _identify(self, handle: Any, known: Identity | None) -> Identity:
        optional = Calls()
        uuid = optional(pynvml.nvmlDeviceGetUUID, handle)
        is_whole = known and known.pci_address and known.name and known.minor is not None
        if known and is_whole and uuid == known.uuid:
            return known

        address = _pci_address(optional(pynvml.nvmlDeviceGetPciInfo, handle))
        minor = optional(pynvml.nvmlDeviceGetMinorNumber, handle)
        if address and (not uuid or minor is None):
            from_kernel = kernel.gpu_information(self._root, address)
            uuid = uuid or from_kernel.uuid
            minor = from_kernel.minor if minor is None else minor
        if not uuid:
            optional.raise_if_all_failed()
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        name = optional(pynvml.nvmlDeviceGetName, handle)
        serial = optional(pynvml.nvmlDeviceGetSerial, handle)
        return Identity(uuid, address, name or None, serial or None, minor)


def _initialise() -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_FunctionNotFound:
        # pynvml only tries nvmlInitWithFlags, but every library has the plain entry point.
        pynvml._nvmlCheckReturn(pynvml._nvmlGetFunctionPointer("nvmlInit_v2")())


def _read_telemetry(handle: Any) -> Telemetry:
    optional = Calls()
    # Only the second version tells the driver's reserve from what jobs use.
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    utilization = optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    persistence = optional(pynvml.nvmlDeviceGetPersistenceMode, handle)
    fabric = optional(_read_fabric, handle)
    telemetry = Telemetry(
        memory_total_bytes=getattr(memory, "total", None) or None,
        memory_used_bytes=getattr(memory, "used", None),
        memory_reserved_bytes=getattr(memory, "reserved", None),
        memory_free_bytes=getattr(memory, "free", None),
        temperature_celsius=optional(
            pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU
        ),
        power_milliwatts=optional(pynvml.nvmlDeviceGetPowerUsage, handle),
        gpu_utilization_percent=getattr(utilization, "gpu", None),
        memory_utilization_percent=getattr(utilization, "memory", None),
        sm_clock_mhz=optional(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        memory_clock_mhz=optional(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        persistence_mode=None if persistence is None else bool(persistence),
        fabric_state=getattr(fabric, "state", None),
        fabric_status=getattr(fabric, "status", None),
    )
    optional.raise_if_all_failed()
    return telemetry


def _read_fabric(handle: Any) -> Any:
    fabric = pynvml.c_nvmlGpuFabricInfo_t()
    pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(fabric))
    return fabric


def _pci_address(pci: Any) -> str | None:
    """sysfs's spelling. NVML pads the domain to eight digits and writes in capitals."""
    bus_id = (pci.busId or pci.busIdLegacy).lower() if pci else ""
    match = re.fullmatch(r"([0-9a-f]+):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", bus_id)
    return f"{int(match[1], 16):04x}:{match[2]}" if match else None


def _failure(error: Any) -> Failure:
    return Failure(error.value, str(error))


def serve(root: Root) -> None:
    session = Session(root)
    answer_questions(lambda _question: asdict(session.report()))


def main(root_directory: str) -> None:
    serve(Root(Path(root_directory)))
