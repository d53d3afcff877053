"""The simulated NVML functions that report errors, link states and events."""

import ctypes
import time
import uuid
from collections.abc import Sequence
from ctypes import POINTER, c_int, c_uint, c_ulonglong, c_void_p
from typing import Any

import pynvml

from gpunode.sim.events import EventSet
from gpunode.sim.faults import LOST
from gpunode.sim.host import SimulatedHost
from gpunode.sim.libnvml.exports import OUT, Device, export, require, supported
from gpunode.sim.profile import SimulatedGpu
from gpunode.vendors.nvidia.nvml.report import WHOLE_GPU
from gpunode.vendors.nvidia.worker.meters import FIELD_IDS, NVLINK_RATE, NVLINK_TRAFFIC

OUT_64 = POINTER(c_ulonglong)
NVLINKS = 18


class HealthFunctions:
    """The health functions, and the state that all function classes share."""

    def __init__(self, host: SimulatedHost, gpus: Sequence[SimulatedGpu]) -> None:
        self.gpus = gpus
        self._host = host
        self._event_sets: dict[int, EventSet] = {}

    def position_of(self, gpu: SimulatedGpu) -> int:
        return [known.pci for known in self.gpus].index(gpu.pci)

    def registered_gpus(self, event_set: int) -> list[int]:
        return sorted(self._event_sets[event_set].gpus)

    @export(Device, POINTER(pynvml.c_nvmlGpuFabricInfo_t))
    def nvmlDeviceGetGpuFabricInfo(self, gpu: SimulatedGpu, out: Any) -> None:
        out.contents.state = supported(gpu.telemetry.fabric_state)
        out.contents.status = gpu.telemetry.fabric_status or 0
        if gpu.structure.clique:
            cluster, _, clique = gpu.structure.clique.partition(".")
            out.contents.clusterUuid[:] = uuid.UUID(cluster).bytes
            out.contents.cliqueId = int(clique)

    @export(Device, c_void_p)
    def nvmlDeviceGetGpuFabricInfoV(self, gpu: SimulatedGpu, address: int) -> None:
        """Version 2 of the structure adds the health mask, and version 3 the summary."""
        summary, mask = gpu.telemetry.fabric_health, gpu.telemetry.fabric_health_mask
        version = c_uint.from_address(address).value
        if version == pynvml.nvmlGpuFabricInfo_v3 and summary is not None:
            info = pynvml.c_nvmlGpuFabricInfo_v3_t.from_address(address)
            info.healthSummary = summary
        elif version == pynvml.nvmlGpuFabricInfo_v2 and (summary, mask) != (None, None):
            info = pynvml.c_nvmlGpuFabricInfo_v2_t.from_address(address)
        else:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH)
        self.nvmlDeviceGetGpuFabricInfo(gpu, ctypes.pointer(info))
        info.healthMask = mask or 0

    @export(Device, c_uint, c_uint, OUT_64)
    def nvmlDeviceGetTotalEccErrors(self, gpu: SimulatedGpu, kind: int, age: int, out: Any) -> None:
        wanted = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        out[0] = supported(gpu.telemetry.uncorrected_ecc_errors if (kind, age) == wanted else None)

    @export(Device, OUT, OUT, OUT, OUT)
    def nvmlDeviceGetRemappedRows(
        self, gpu: SimulatedGpu, _corrected: Any, _uncorrected: Any, pending: Any, failed: Any
    ) -> None:
        pending[0] = supported(None if gpu.structure.mig_mode else gpu.telemetry.remap_pending)
        failed[0] = supported(gpu.telemetry.remap_failed)

    @export(Device, POINTER(pynvml.c_nvmlEccSramErrorStatus_v1_t))
    def nvmlDeviceGetSramEccErrorStatus(self, gpu: SimulatedGpu, out: Any) -> None:
        out.contents.bThresholdExceeded = supported(gpu.telemetry.sram_threshold_exceeded)

    @export(Device, POINTER(pynvml.c_nvmlUnrepairableMemory_v1_t))
    def nvmlDeviceGetUnrepairableMemoryFlag_v1(self, gpu: SimulatedGpu, out: Any) -> None:
        if out.contents.version != pynvml.nvmlUnrepairableMemory_v1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH)
        out.contents.unrepairableMemory = supported(gpu.telemetry.unrepairable_memory)

    @export(Device, c_uint, OUT, c_void_p)
    def nvmlDeviceGetRetiredPages(
        self, gpu: SimulatedGpu, cause: int, count: Any, _addresses: int | None
    ) -> None:
        pages = supported(gpu.telemetry.retired_pages)
        pages = pages if cause == pynvml.NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR else 0
        room, count[0] = count[0], pages
        require(room >= pages, pynvml.NVML_ERROR_INSUFFICIENT_SIZE)

    @export(Device, OUT)
    def nvmlDeviceGetRetiredPagesPendingStatus(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = supported(gpu.telemetry.retirement_pending)

    @export(Device, c_int, c_void_p)
    def nvmlDeviceGetFieldValues(self, gpu: SimulatedGpu, count: int, address: int) -> None:
        links = None if gpu.telemetry.nvlinks_up is None else max(_link_count(gpu), NVLINKS)
        values = {
            pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION: gpu.telemetry.recovery_action,
            pynvml.NVML_FI_DEV_REMAPPED_PENDING: gpu.telemetry.remap_pending,
            pynvml.NVML_FI_DEV_REMAPPED_FAILURE: gpu.telemetry.remap_failed,
            pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT: links,
        }
        meters = gpu.meters.numbers
        values |= {FIELD_IDS[name]: int(meters[name]) for name in meters.keys() & FIELD_IDS}
        if NVLINK_RATE in meters:
            values |= dict.fromkeys(NVLINK_TRAFFIC, int(meters[NVLINK_RATE] * time.monotonic() / 2))
        for field in (pynvml.c_nvmlFieldValue_t * count).from_address(address):
            value = values.get(field.fieldId)
            field.nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED if value is None else 0
            field.valueType = pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
            field.value.ullVal = value or 0

    @export(Device, c_uint, OUT)
    def nvmlDeviceGetNvLinkState(self, gpu: SimulatedGpu, link: int, out: Any) -> None:
        """MIG mode shuts a GPU's links down, and NVML then reports them as inactive."""
        supported(link if link < _link_count(gpu) else None)
        out[0] = link < supported(gpu.telemetry.nvlinks_up) and not gpu.structure.mig_mode

    @export(Device, OUT)
    def nvmlDeviceGetMaxPcieLinkWidth(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = supported(gpu.telemetry.pcie_max_width)

    @export(Device, OUT)
    def nvmlDeviceGetCurrPcieLinkWidth(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = supported(gpu.telemetry.pcie_width)

    @export(Device, OUT)
    def nvmlDeviceGetCurrPcieLinkGeneration(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = supported(gpu.telemetry.pcie_generation)

    @export(Device, OUT_64)
    def nvmlDeviceGetCurrentClocksEventReasons(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = supported(gpu.telemetry.clock_event_reasons)

    @export(Device, OUT_64)
    def nvmlDeviceGetCurrentClocksThrottleReasons(self, gpu: SimulatedGpu, out: Any) -> None:
        self.nvmlDeviceGetCurrentClocksEventReasons(gpu, out)

    @export(Device, OUT_64)
    def nvmlDeviceGetSupportedEventTypes(self, _gpu: SimulatedGpu, out: Any) -> None:
        out[0] = pynvml.nvmlEventTypeXidCriticalError

    @export(c_void_p)
    def nvmlEventSetCreate(self, out: int) -> None:
        event_set = EventSet(self._host.root)
        self._event_sets[id(event_set)] = event_set
        c_void_p.from_address(out).value = id(event_set)

    @export(Device, c_ulonglong, c_void_p)
    def nvmlDeviceRegisterEvents(self, gpu: SimulatedGpu, types: int, handle: int) -> None:
        supported(types if types == pynvml.nvmlEventTypeXidCriticalError else None)
        self._event_sets[handle].gpus.add(self.position_of(gpu))

    @export(c_void_p, POINTER(pynvml.c_nvmlEventData_t), c_uint)
    def nvmlEventSetWait_v2(self, handle: int, out: Any, milliseconds: int) -> None:
        event_set, deadline = self._event_sets[handle], time.monotonic() + milliseconds / 1000
        while not (xid := event_set.take()):
            faults = self._host.faults
            if any(faults.effect_on("nvmlDeviceGetUUID", gpu) == LOST for gpu in event_set.gpus):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
            if (remaining := deadline - time.monotonic()) <= 0:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
            event_set.watcher.wait(remaining)
        event = out.contents
        event.device = ctypes.cast(xid.gpu + 1, pynvml.c_nvmlDevice_t)
        event.eventType, event.eventData = pynvml.nvmlEventTypeXidCriticalError, xid.number
        event.gpuInstanceId = WHOLE_GPU if xid.instance is None else xid.instance

    @export(c_void_p)
    def nvmlEventSetFree(self, handle: int) -> None:
        self._event_sets.pop(handle).close()


def _link_count(gpu: SimulatedGpu) -> int:
    """Returns how many of the GPU's NVLinks report a state."""
    return max(gpu.telemetry.nvlinks_up or 0, gpu.telemetry.nvlink_count or 0)
