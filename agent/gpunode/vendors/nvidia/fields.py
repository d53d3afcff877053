"""The DCGM fields that can be read through NVML, with the meter that supplies each."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from gpunode.config.metrics import DcgmConfig
from gpunode.model import Metric

MIB = 1024 * 1024
XID, USED_SHARE = "xid", "memory_used_share"


@dataclass(frozen=True)
class DcgmField:
    """A DCGM field, and how to compute it from one of a GPU's meters."""

    metric: Metric
    # The meter is in NVML's unit. Multiplying it by `scale` gives DCGM's unit.
    meter: str
    scale: float = 1
    is_default: bool = False
    # The field's other names, in DCGM 4.6 and in dcgm-exporter 1.x.
    aliases: tuple[str, ...] = ()


def _field(kind: str, name: str, meter: str, text: str, scale: float = 1) -> DcgmField:
    """Builds a field from a row of the table.

    `name` is the field's name followed by its aliases. A leading `*` marks a default field.
    """
    names = [
        word if word.startswith("dcgm_") else f"DCGM_FI_{word}" for word in name.lstrip("*").split()
    ]
    return DcgmField(Metric(names[0], text, kind), meter, scale, name[0] == "*", tuple(names[1:]))


G, C, L = "gauge", "counter", "label"
# fmt: off
FIELDS = tuple(_field(*row) for row in (
    (G, "*DEV_SM_CLOCK dcgm_sm_clock", "sm_clock_mhz", "Multiprocessor clock, MHz."),
    (G, "*DEV_MEM_CLOCK dcgm_memory_clock", "memory_clock_mhz", "Memory clock, MHz."),
    (G, "*DEV_GPU_TEMP DEV_GPU_TEMP_CELSIUS dcgm_gpu_temp",
     "temperature_celsius", "Die temperature, degrees Celsius."),
    (G, "*DEV_MEMORY_TEMP DEV_MEMORY_TEMP_CELSIUS dcgm_memory_temp",
     "memory_celsius", "Memory temperature, degrees Celsius."),
    (G, "*DEV_POWER_USAGE DEV_BOARD_POWER_WATTS dcgm_power_usage",
     "power_milliwatts", "Board power, watts.", 0.001),
    (G, "DEV_POWER_MGMT_LIMIT DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS",
     "power_limit_milliwatts", "Power limit, watts.", 0.001),
    (C, "*DEV_TOTAL_ENERGY_CONSUMPTION dcgm_total_energy_consumption",
     "energy_millijoules", "Energy since the driver was loaded, millijoules."),
    (G, "DEV_FAN_SPEED", "fan_percent", "Fan speed, percent."),
    (G, "DEV_PSTATE DEV_GPU_PSTATE", "performance_state", "Performance state, 0 the fastest."),
    (G, "*DEV_GPU_UTIL DEV_GPU_UTIL_RATIO dcgm_gpu_utilization",
     "gpu_utilization_percent", "Time with a kernel running, percent."),
    (G, "*DEV_MEM_COPY_UTIL dcgm_mem_copy_utilization",
     "memory_utilization_percent", "Time with memory busy, percent."),
    (G, "*DEV_ENC_UTIL dcgm_enc_utilization", "encoder_percent", "Encoder load, percent."),
    (G, "*DEV_DEC_UTIL dcgm_dec_utilization", "decoder_percent", "Decoder load, percent."),
    (G, "*DEV_FB_FREE dcgm_fb_free", "memory_free_bytes", "Free memory, MiB.", 1 / MIB),
    (G, "*DEV_FB_USED dcgm_fb_used", "memory_used_bytes", "Used memory, MiB.", 1 / MIB),
    (G, "*DEV_FB_RESERVED", "memory_reserved_bytes", "Memory kept by the driver, MiB.", 1 / MIB),
    (G, "DEV_FB_TOTAL", "memory_total_bytes", "All memory, MiB.", 1 / MIB),
    (G, "DEV_FB_USED_PERCENT DEV_FB_USED_RATIO", USED_SHARE, "Share of memory in use, 0 to 1."),
    (G, "*DEV_XID_ERRORS DEV_XID_ERROR dcgm_xid_errors",
     XID, "The Xid that stands against the GPU, or else the last within 5 minutes, or 0."),
    (G, "DEV_CLOCKS_EVENT_REASONS DEV_CLOCK_THROTTLE_REASONS",
     "clock_event_reasons", "Why the clocks are held back, as NVML's bits."),
    (C, "DEV_POWER_VIOLATION dcgm_power_violation",
     "power_violation_ns", "Time held back by the power limit, nanoseconds."),
    (C, "DEV_THERMAL_VIOLATION dcgm_thermal_violation",
     "thermal_violation_ns", "Time held back by heat, nanoseconds."),
    (C, "DEV_SYNC_BOOST_VIOLATION dcgm_sync_boost_violation",
     "sync_boost_violation_ns", "Time held back by sync boost, nanoseconds."),
    (C, "DEV_BOARD_LIMIT_VIOLATION dcgm_board_limit_violation",
     "board_limit_violation_ns", "Time held back by the board's limit, nanoseconds."),
    (C, "DEV_LOW_UTIL_VIOLATION dcgm_low_util_violation",
     "low_load_violation_ns", "Time held back by low load, nanoseconds."),
    (C, "DEV_RELIABILITY_VIOLATION dcgm_reliability_violation",
     "reliability_violation_ns", "Time held back for reliability, nanoseconds."),
    (C, "DEV_ECC_SBE_VOL_TOTAL dcgm_ecc_sbe_volatile_total",
     "ecc_single_volatile", "Single-bit errors since the driver was loaded."),
    (C, "DEV_ECC_DBE_VOL_TOTAL dcgm_ecc_dbe_volatile_total",
     "ecc_double_volatile", "Double-bit errors since the driver was loaded."),
    (C, "DEV_ECC_SBE_AGG_TOTAL dcgm_ecc_sbe_aggregate_total",
     "ecc_single_aggregate", "Single-bit errors in the GPU's life."),
    (C, "DEV_ECC_DBE_AGG_TOTAL dcgm_ecc_dbe_aggregate_total",
     "ecc_double_aggregate", "Double-bit errors in the GPU's life."),
    (C, "DEV_RETIRED_SBE DEV_PAGE_RETIRED_SBE_TOTAL dcgm_retired_pages_sbe",
     "pages_retired_single", "Pages retired for single-bit errors."),
    (C, "DEV_RETIRED_DBE DEV_PAGE_RETIRED_DBE_TOTAL dcgm_retired_pages_dbe",
     "pages_retired_double", "Pages retired for double-bit errors."),
    (C, "DEV_RETIRED_PENDING DEV_PAGE_RETIRED_PENDING dcgm_retired_pages_pending",
     "retirement_pending", "1 if a page waits to be retired."),
    (C, "*DEV_CORRECTABLE_REMAPPED_ROWS DEV_ROW_REMAP_CORRECTABLE_TOTAL",
     "rows_remapped_corrected", "Rows remapped for correctable errors."),
    (C, "*DEV_UNCORRECTABLE_REMAPPED_ROWS DEV_ROW_REMAP_UNCORRECTABLE_TOTAL",
     "rows_remapped_uncorrected", "Rows remapped for uncorrectable errors."),
    (G, "*DEV_ROW_REMAP_FAILURE DEV_ROW_REMAP_FAILED", "remap_failed", "1 if a remapping failed."),
    (G, "DEV_ROW_REMAP_PENDING", "remap_pending", "1 if a remapping waits for a reset."),
    (C, "*DEV_PCIE_REPLAY_COUNTER DEV_PCIE_REPLAY_TOTAL dcgm_pcie_replay_counter",
     "pcie_replays", "PCIe packets sent again."),
    (G, "DEV_PCIE_LINK_GEN", "pcie_generation", "The PCIe link's generation now."),
    (G, "DEV_PCIE_LINK_WIDTH", "pcie_width", "The PCIe link's lanes now."),
    (C, "*DEV_NVLINK_BANDWIDTH_TOTAL DEV_NVLINK_THROUGHPUT_TOTAL dcgm_nvlink_bandwidth_total",
     "nvlink_kib_per_second", "NVLink traffic, 1000 KiB a second. A rate, despite its type.", 1e-3),
    (C, "DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL DEV_NVLINK_CRC_FLIT_ERROR_TOTAL "
     "dcgm_nvlink_flit_crc_error_count_total", "nvlink_flit_errors", "NVLink flow-control errors."),
    (C, "DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL DEV_NVLINK_CRC_DATA_ERROR_TOTAL "
     "dcgm_nvlink_data_crc_error_count_total", "nvlink_data_errors", "NVLink data errors."),
    (C, "DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL DEV_NVLINK_REPLAY_ERROR_TOTAL "
     "dcgm_nvlink_replay_error_count_total", "nvlink_replays", "NVLink packets sent again."),
    (C, "DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL DEV_NVLINK_RECOVERY_ERROR_TOTAL "
     "dcgm_nvlink_recovery_error_count_total", "nvlink_recoveries", "NVLink recoveries."),
    (G, "*DEV_VGPU_LICENSE_STATUS", "vgpu_licensed", "1 if the vGPU is licensed."),
    (G, "*PROF_GR_ENGINE_ACTIVE PROF_GR_ENGINE_UTIL_RATIO",
     "gpm_graphics_percent", "Share of time with the graphics engine active.", 0.01),
    (G, "PROF_SM_ACTIVE PROF_SM_UTIL_RATIO",
     "gpm_sm_percent", "Share of multiprocessors with work.", 0.01),
    (G, "PROF_SM_OCCUPANCY PROF_SM_OCCUPANCY_RATIO",
     "gpm_occupancy_percent", "Share of warps that are resident.", 0.01),
    (G, "*PROF_PIPE_TENSOR_ACTIVE PROF_TENSOR_UTIL_RATIO",
     "gpm_tensor_percent", "Share of time with tensor cores active.", 0.01),
    (G, "*PROF_DRAM_ACTIVE PROF_DRAM_UTIL_RATIO",
     "gpm_dram_percent", "Share of memory bandwidth in use.", 0.01),
    (G, "PROF_PIPE_FP64_ACTIVE PROF_FP64_UTIL_RATIO",
     "gpm_fp64_percent", "Share of time with FP64 units active.", 0.01),
    (G, "PROF_PIPE_FP32_ACTIVE PROF_FP32_UTIL_RATIO",
     "gpm_fp32_percent", "Share of time with FP32 units active.", 0.01),
    (G, "PROF_PIPE_FP16_ACTIVE PROF_FP16_UTIL_RATIO",
     "gpm_fp16_percent", "Share of time with FP16 units active.", 0.01),
    (G, "*PROF_PCIE_TX_BYTES", "gpm_pcie_tx_mib", "Sent over PCIe, bytes a second.", MIB),
    (G, "*PROF_PCIE_RX_BYTES", "gpm_pcie_rx_mib", "Received over PCIe, bytes a second.", MIB),
    (G, "PROF_NVLINK_TX_BYTES", "gpm_nvlink_tx_mib", "Sent over NVLink, bytes a second.", MIB),
    (G, "PROF_NVLINK_RX_BYTES", "gpm_nvlink_rx_mib", "Received over NVLink, bytes a second.", MIB),
    (L, "*DRIVER_VERSION SYSTEM_DRIVER_VERSION", "driver_version", "The driver's version."),
    (L, "NVML_VERSION SYSTEM_NVML_VERSION", "nvml_version", "NVML's version."),
    (L, "DEV_NAME DEV_GPU_NAME", "name", "The product."),
    (L, "DEV_BRAND DEV_GPU_BRAND", "brand", "The product's line."),
    (L, "DEV_SERIAL DEV_BOARD_SERIAL", "serial", "The board's serial number."),
    (L, "DEV_VBIOS_VERSION", "vbios_version", "The VBIOS's version."),
    (L, "DEV_OEM_INFOROM_VER DEV_INFOROM_OEM_VERSION", "oem_inforom", "The OEM inforom."),
    (L, "DEV_ECC_INFOROM_VER DEV_INFOROM_ECC_VERSION", "ecc_inforom", "The ECC inforom."),
    (L, "DEV_POWER_INFOROM_VER DEV_INFOROM_POWER_VERSION", "power_inforom", "The power inforom."),
    (L, "DEV_INFOROM_IMAGE_VER DEV_INFOROM_IMAGE_VERSION", "inforom_image", "The inforom image."),
))
# fmt: on
BY_NAME = {name.upper(): field for field in FIELDS for name in (field.metric.name, *field.aliases)}
TEXT_METERS = {field.meter for field in FIELDS if field.metric.kind == L}


@lru_cache(maxsize=2)
def chosen_fields(config: DcgmConfig) -> tuple[DcgmField, ...]:
    """Returns the fields to export, with the name, type and help that the counters file gives."""
    if config.counters is None:
        return tuple(field for field in FIELDS if field.is_default)
    return tuple(
        replace(
            field, metric=Metric(counter.field, counter.help or field.metric.help, counter.kind)
        )
        for counter in config.counters
        if (field := BY_NAME.get(counter.field.upper()))
        if counter.kind == L or field.meter not in TEXT_METERS
    )


def warnings(config: DcgmConfig) -> Iterator[str]:
    """Yields a warning for each field in the counters file that cannot be exported."""
    chosen = {field.metric.name for field in chosen_fields(config)}
    for name in (counter.field for counter in config.counters or () if counter.field not in chosen):
        if name.upper() in BY_NAME:
            yield f"{config.counters_file}: {name} is text, so it has no series; make it a label"
            continue
        close = difflib.get_close_matches(name.upper(), BY_NAME, n=1, cutoff=0.93)
        hint = f"; did you mean {close[0]}?" if close else ""
        yield f"{config.counters_file}: {name} has no series, since gpunode cannot read it{hint}"
