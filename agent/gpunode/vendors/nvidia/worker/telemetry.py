"""Reads one GPU's sensors, error counters and link states at every poll."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

import pynvml

from gpunode.vendors.nvidia.nvml.report import Telemetry
from gpunode.vendors.nvidia.worker.calls import OptionalCalls

# The member of a field's value union that is valid, by nvmlValueType_t.
VALUE_MEMBERS = dict(enumerate(["dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal"]))


def read_telemetry(handle: Any) -> tuple[Telemetry, tuple[str, ...]]:
    """Returns a GPU's telemetry, and a description of each call that failed."""
    # The driver answers many calls from its own memory, and only the sensors show that the GPU
    # responds. They are a separate group, so the GPU is unreadable if all of them fail.
    optional, sensor = OptionalCalls(), OptionalCalls()
    memory = read_memory(handle, optional)
    utilization = sensor(pynvml.nvmlDeviceGetUtilizationRates, handle)
    persistence = optional(pynvml.nvmlDeviceGetPersistenceMode, handle)
    fabric = read_newest_fabric(handle, optional)
    links = optional(_read_nvlinks, handle)
    rows = optional(pynvml.nvmlDeviceGetRemappedRows, handle)
    remap_pending, remap_failed = (
        rows[2:] if rows else optional(_read_remap_fields, handle) or (None, None)
    )
    reasons = optional(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if reasons is None:
        # Drivers before 535 have the call under this name.
        reasons = optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    telemetry = Telemetry(
        **memory,
        temperature_celsius=sensor(
            pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU
        ),
        power_milliwatts=sensor(pynvml.nvmlDeviceGetPowerUsage, handle),
        gpu_utilization_percent=getattr(utilization, "gpu", None),
        memory_utilization_percent=getattr(utilization, "memory", None),
        sm_clock_mhz=sensor(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        memory_clock_mhz=sensor(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        persistence_mode=_flag(persistence),
        fabric_state=getattr(fabric, "state", None),
        fabric_status=getattr(fabric, "status", None),
        fabric_health=getattr(fabric, "healthSummary", None) or None,
        fabric_health_mask=getattr(fabric, "healthMask", None) or None,
        uncorrected_ecc_errors=optional(
            pynvml.nvmlDeviceGetTotalEccErrors,
            handle,
            pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            pynvml.NVML_VOLATILE_ECC,
        ),
        remap_pending=_flag(remap_pending),
        remap_failed=_flag(remap_failed),
        sram_threshold_exceeded=_flag(optional(_read_sram_threshold, handle)),
        unrepairable_memory=_flag(optional(pynvml.nvmlDeviceGetUnrepairableMemoryFlag_v1, handle)),
        retired_pages=optional(_count_retired_pages, handle),
        retirement_pending=_flag(optional(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)),
        recovery_action=optional(_read_field, handle, pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION),
        nvlinks_up=None if links is None else sum(links.values()),
        nvlink_count=None if links is None else len(links),
        pcie_width=optional(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
        pcie_max_width=optional(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
        pcie_generation=optional(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, handle),
        clock_event_reasons=reasons,
    )
    sensor.raise_if_all_failed()
    optional.raise_if_all_failed()
    return telemetry, tuple(dict.fromkeys([*sensor.failed, *optional.failed]))


def read_memory(handle: Any, optional: OptionalCalls) -> dict[str, int | None]:
    """Returns the memory sizes of a GPU or MIG device, by the names of Telemetry's fields."""
    # Only version 2 separates the memory that the driver reserves from what jobs use.
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    sizes = {
        f"memory_{kind}_bytes": getattr(memory, kind, None) for kind in ("used", "reserved", "free")
    }
    return sizes | {"memory_total_bytes": getattr(memory, "total", None) or None}


def read_fields(handle: Any, fields: Sequence[int | tuple[int, int]]) -> list[float | None]:
    """Returns the values of NVML fields, in one call. A field is an ID, or an ID and a scope."""
    values = pynvml.nvmlDeviceGetFieldValues(handle, fields)
    return [None if value.nvmlReturn else _field_value(value) for value in values]


def _field_value(field: Any) -> float | None:
    # Drivers report the wrong value type for the memory temperature.
    is_mistyped = field.fieldId == pynvml.NVML_FI_DEV_MEMORY_TEMP
    member = "uiVal" if is_mistyped else VALUE_MEMBERS.get(field.valueType)
    return getattr(field.value, member) if member else None


def _read_remap_fields(handle: Any) -> list[int | None]:
    """Returns whether a row remapping is pending, and whether one has failed.

    According to nvml.h, nvmlDeviceGetRemappedRows does not support a GPU with MIG on.
    """
    fields = pynvml.NVML_FI_DEV_REMAPPED_PENDING, pynvml.NVML_FI_DEV_REMAPPED_FAILURE
    return [None if value is None else int(value) for value in read_fields(handle, fields)]


def _flag(value: int | None) -> bool | None:
    return None if value is None else bool(value)


def read_fabric(handle: Any) -> Any:
    """Returns the GPU's fabric information, in version 1 of the structure."""
    fabric = pynvml.c_nvmlGpuFabricInfo_t()
    pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(fabric))
    return fabric


def read_newest_fabric(handle: Any, optional: OptionalCalls) -> Any:
    """Returns the GPU's fabric information in the newest version that works, or None.

    Version 2 adds the health mask, and version 3 adds the health summary.
    """
    return (
        optional(_read_versioned_fabric, handle, pynvml.c_nvmlGpuFabricInfo_v3_t())
        or optional(_read_versioned_fabric, handle, pynvml.c_nvmlGpuFabricInfo_v2_t())
        or optional(read_fabric, handle)
    )


def _read_versioned_fabric(handle: Any, fabric: Any) -> Any:
    pynvml.nvmlDeviceGetGpuFabricInfoV(handle, ctypes.byref(fabric))
    return fabric


def _read_sram_threshold(handle: Any) -> int:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    pynvml.nvmlDeviceGetSramEccErrorStatus(handle, ctypes.byref(status))
    return int(status.bThresholdExceeded)


def _count_retired_pages(handle: Any) -> int:
    causes = range(pynvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
    return sum(len(pynvml.nvmlDeviceGetRetiredPages(handle, cause)) for cause in causes)


def _read_field(handle: Any, field_id: int) -> int:
    [field] = pynvml.nvmlDeviceGetFieldValues(handle, [field_id])
    if field.nvmlReturn:
        raise pynvml.NVMLError(field.nvmlReturn)
    return int(field.value.uiVal)


def nvlinks_up(handle: Any) -> list[int]:
    return [link for link, is_up in _read_nvlinks(handle).items() if is_up]


def _read_nvlinks(handle: Any) -> dict[int, bool]:
    """Returns whether each NVLink is up, omitting those that this product does not support."""
    links = {}
    for link in range(_read_field(handle, pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT)):
        with contextlib.suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_InvalidArgument):
            state = pynvml.nvmlDeviceGetNvLinkState(handle, link)
            links[link] = state == pynvml.NVML_FEATURE_ENABLED
    return links
