"""Reads the values that only metrics need. None of them affects a GPU's health."""

import time
from collections.abc import Callable, Collection
from typing import Any

import pynvml

from gpunode.vendors.nvidia.nvml.report import Meters, MigDevice, Structure
from gpunode.vendors.nvidia.worker.calls import OptionalCalls
from gpunode.vendors.nvidia.worker.gpm import Profiler
from gpunode.vendors.nvidia.worker.telemetry import read_fields, read_memory

FIELD_IDS = {
    "memory_celsius": pynvml.NVML_FI_DEV_MEMORY_TEMP,
    "energy_millijoules": pynvml.NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION,
    "power_violation_ns": pynvml.NVML_FI_DEV_PERF_POLICY_POWER,
    "thermal_violation_ns": pynvml.NVML_FI_DEV_PERF_POLICY_THERMAL,
    "sync_boost_violation_ns": pynvml.NVML_FI_DEV_PERF_POLICY_SYNC_BOOST,
    "board_limit_violation_ns": pynvml.NVML_FI_DEV_PERF_POLICY_BOARD_LIMIT,
    "low_load_violation_ns": pynvml.NVML_FI_DEV_PERF_POLICY_LOW_UTILIZATION,
    "reliability_violation_ns": pynvml.NVML_FI_DEV_PERF_POLICY_RELIABILITY,
    "ecc_single_volatile": pynvml.NVML_FI_DEV_ECC_SBE_VOL_TOTAL,
    "ecc_double_volatile": pynvml.NVML_FI_DEV_ECC_DBE_VOL_TOTAL,
    "ecc_single_aggregate": pynvml.NVML_FI_DEV_ECC_SBE_AGG_TOTAL,
    "ecc_double_aggregate": pynvml.NVML_FI_DEV_ECC_DBE_AGG_TOTAL,
    "pages_retired_single": pynvml.NVML_FI_DEV_RETIRED_SBE,
    "pages_retired_double": pynvml.NVML_FI_DEV_RETIRED_DBE,
    "rows_remapped_corrected": pynvml.NVML_FI_DEV_REMAPPED_COR,
    "rows_remapped_uncorrected": pynvml.NVML_FI_DEV_REMAPPED_UNC,
    "nvlink_flit_errors": pynvml.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
    "nvlink_data_errors": pynvml.NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
    "nvlink_replays": pynvml.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
    "nvlink_recoveries": pynvml.NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
}
NVLINK_RATE = "nvlink_kib_per_second"
ALL_LINKS = 0xFFFFFFFF
NVLINK_TRAFFIC = (
    pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
    pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
)
# A GPU without the sensor may return zero or nonsense instead of an error.
PLAUSIBLE_CELSIUS = range(1, 201)
BRANDS = {
    pynvml.NVML_BRAND_QUADRO: "Quadro",
    pynvml.NVML_BRAND_TESLA: "Tesla",
    pynvml.NVML_BRAND_NVS: "NVS",
    pynvml.NVML_BRAND_GRID: "Grid",
    pynvml.NVML_BRAND_GEFORCE: "GeForce",
    pynvml.NVML_BRAND_TITAN: "Titan",
    pynvml.NVML_BRAND_NVIDIA_VAPPS: "NVIDIA vApps",
    pynvml.NVML_BRAND_NVIDIA_VPC: "NVIDIA VPC",
    pynvml.NVML_BRAND_NVIDIA_VCS: "NVIDIA VCS",
    pynvml.NVML_BRAND_NVIDIA_VWS: "NVIDIA vWS",
    pynvml.NVML_BRAND_NVIDIA_VGAMING: "NVIDIA vGaming",
    pynvml.NVML_BRAND_QUADRO_RTX: "Quadro RTX",
    pynvml.NVML_BRAND_NVIDIA_RTX: "NVIDIA RTX",
    pynvml.NVML_BRAND_NVIDIA: "NVIDIA",
}
INFOROMS = {
    "oem_inforom": pynvml.NVML_INFOROM_OEM,
    "ecc_inforom": pynvml.NVML_INFOROM_ECC,
    "power_inforom": pynvml.NVML_INFOROM_POWER,
}


def _is_licensed(handle: Any) -> int | None:
    """Returns 1 if a vGPU is licensed, 0 if it is not, and None if the GPU needs no licence."""
    licences = pynvml.nvmlDeviceGetGridLicensableFeatures(handle)
    features = licences.gridLicensableFeatures[: licences.licensableFeaturesCount]
    is_licensed = any(feature.featureState for feature in features)
    return int(is_licensed) if licences.isGridLicenseSupported else None


def _inforom(kind: int) -> Callable[[Any], str]:
    return lambda handle: pynvml.nvmlDeviceGetInforomVersion(handle, kind)


NUMBERS: dict[str, Callable[[Any], float | None]] = {
    "encoder_percent": lambda handle: pynvml.nvmlDeviceGetEncoderUtilization(handle)[0],
    "decoder_percent": lambda handle: pynvml.nvmlDeviceGetDecoderUtilization(handle)[0],
    "pcie_replays": pynvml.nvmlDeviceGetPcieReplayCounter,
    "power_limit_milliwatts": pynvml.nvmlDeviceGetPowerManagementLimit,
    "fan_percent": pynvml.nvmlDeviceGetFanSpeed,
    "performance_state": pynvml.nvmlDeviceGetPerformanceState,
    "vgpu_licensed": _is_licensed,
}
TEXTS: dict[str, Callable[[Any], str | None]] = {
    "nvml_version": lambda _handle: pynvml.nvmlSystemGetNVMLVersion(),
    "brand": lambda handle: BRANDS.get(pynvml.nvmlDeviceGetBrand(handle)),
    "vbios_version": pynvml.nvmlDeviceGetVbiosVersion,
    "inforom_image": pynvml.nvmlDeviceGetInforomImageVersion,
    **{name: _inforom(kind) for name, kind in INFOROMS.items()},
}


class MeterReader:
    """Reads one GPU's meters.

    It keeps the previous poll's counters to compute rates, and reads each text value only once.
    """

    def __init__(self) -> None:
        self._profiler = Profiler()
        self._traffic: tuple[float, float] | None = None
        self._texts: dict[str, str | None] = {}

    def read(self, handle: Any, structure: Structure, wanted: Collection[str]) -> Meters:
        if not wanted:
            return Meters()
        optional = OptionalCalls()
        fields = {name: field for name, field in FIELD_IDS.items() if name in wanted}
        values = optional(read_fields, handle, [*fields.values()]) if fields else None
        numbers = dict(zip(fields, values or (), strict=False))
        if numbers.get("memory_celsius") not in PLAUSIBLE_CELSIUS:
            numbers.pop("memory_celsius", None)
        numbers |= {key: optional(read, handle) for key, read in NUMBERS.items() if key in wanted}
        if NVLINK_RATE in wanted:
            numbers[NVLINK_RATE] = optional(self._nvlink_rate, handle)
        for name in TEXTS.keys() & wanted - self._texts.keys():
            self._texts[name] = optional(TEXTS[name], handle)

        devices = {device.gpu_instance: device for device in structure.mig_devices}
        profiles = self._profiler.read(handle, [*devices] or [None], wanted)
        instances = {
            str(instance): _without_empty(optional(_memory_of, handle, device) or {})
            | profiles[instance]
            for instance, device in devices.items()
        }
        return Meters(
            _without_empty(numbers) | profiles.get(None, {}), _without_empty(self._texts), instances
        )

    def _nvlink_rate(self, handle: Any) -> float | None:
        """Returns the NVLink traffic since the previous poll, in KiB a second."""
        sent, received = read_fields(handle, [(field, ALL_LINKS) for field in NVLINK_TRAFFIC])
        before, self._traffic = self._traffic, None
        if sent is None or received is None:
            return None
        total, now = self._traffic = sent + received, time.monotonic()
        return (total - before[0]) / (now - before[1]) if before and total >= before[0] else None


def _memory_of(handle: Any, device: MigDevice) -> dict[str, int | None]:
    return read_memory(
        pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, device.index), OptionalCalls()
    )


def _without_empty(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, "")}
