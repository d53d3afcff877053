"""Compares the DCGM series of /metrics, and their labels, with nvidia-smi."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from prometheus_client.samples import Sample

from gpunode.vendors.nvidia.crosscheck.comparison import Comparer, Reference, not_compared
from gpunode.vendors.nvidia.crosscheck.readings import (
    NOT_SHOWN,
    OTHER_INTERVAL,
    READINGS,
    number,
    text,
)
from gpunode.vendors.nvidia.crosscheck.results import Result
from gpunode.vendors.nvidia.crosscheck.smi import Section, SmiSample
from gpunode.vendors.nvidia.fields import MIB

NOT_ABOUT_GPU = not_compared("it describes the agent, kubelet or the host, not the GPU")


def _used_share(gpu: Section) -> float | None:
    used, free = (number(f"memory.{part}").read(gpu) for part in ("used", "free"))
    return None if used is None or free is None else used / ((used + free) or 1)


def _mebibytes(meter: str) -> Reference[Section]:
    return READINGS[meter].scaled(1 / MIB)


def _instance_profile(gpu: Section) -> str:
    return gpu.values["profile"].rpartition("c.")[2]


# The expected values, in the units that DCGM documents. No name or scale is taken from fields.py,
# so that a mistake there shows up as a difference.
DCGM_SERIES: dict[str, Reference[Section]] = {
    f"DCGM_FI_{name}": READINGS[source] if isinstance(source, str) else source
    for name, source in dict[str, str | Reference[Section]](
        DEV_SM_CLOCK="sm_clock_mhz",
        DEV_MEM_CLOCK="memory_clock_mhz",
        DEV_GPU_TEMP="temperature_celsius",
        DEV_MEMORY_TEMP="memory_celsius",
        DEV_POWER_USAGE=READINGS["power_milliwatts"].scaled(1e-3),
        DEV_POWER_MGMT_LIMIT=READINGS["power_limit_milliwatts"].scaled(1e-3),
        DEV_TOTAL_ENERGY_CONSUMPTION="energy_millijoules",
        DEV_FAN_SPEED="fan_percent",
        DEV_PSTATE="performance_state",
        DEV_GPU_UTIL="gpu_utilization_percent",
        DEV_MEM_COPY_UTIL="memory_utilization_percent",
        DEV_ENC_UTIL="encoder_percent",
        DEV_DEC_UTIL="decoder_percent",
        DEV_FB_FREE=_mebibytes("memory_free_bytes"),
        DEV_FB_USED=_mebibytes("memory_used_bytes"),
        DEV_FB_RESERVED=_mebibytes("memory_reserved_bytes"),
        DEV_FB_TOTAL=_mebibytes("memory_total_bytes"),
        DEV_FB_USED_PERCENT=Reference(_used_share, tolerance=0.01),
        DEV_XID_ERRORS=NOT_SHOWN,
        DEV_CLOCKS_EVENT_REASONS="clock_event_reasons",
        DEV_POWER_VIOLATION="power_violation_ns",
        DEV_THERMAL_VIOLATION="thermal_violation_ns",
        DEV_SYNC_BOOST_VIOLATION="sync_boost_violation_ns",
        DEV_BOARD_LIMIT_VIOLATION="board_limit_violation_ns",
        DEV_LOW_UTIL_VIOLATION="low_load_violation_ns",
        DEV_RELIABILITY_VIOLATION="reliability_violation_ns",
        DEV_ECC_SBE_VOL_TOTAL="ecc_single_volatile",
        DEV_ECC_DBE_VOL_TOTAL="ecc_double_volatile",
        DEV_ECC_SBE_AGG_TOTAL="ecc_single_aggregate",
        DEV_ECC_DBE_AGG_TOTAL="ecc_double_aggregate",
        DEV_RETIRED_SBE="pages_retired_single",
        DEV_RETIRED_DBE="pages_retired_double",
        DEV_RETIRED_PENDING="retirement_pending",
        DEV_CORRECTABLE_REMAPPED_ROWS="rows_remapped_corrected",
        DEV_UNCORRECTABLE_REMAPPED_ROWS="rows_remapped_uncorrected",
        DEV_ROW_REMAP_FAILURE="remap_failed",
        DEV_ROW_REMAP_PENDING="remap_pending",
        DEV_PCIE_REPLAY_COUNTER="pcie_replays",
        DEV_PCIE_LINK_GEN="pcie_generation",
        DEV_PCIE_LINK_WIDTH="pcie_width",
        DEV_NVLINK_BANDWIDTH_TOTAL="nvlink_kib_per_second",
        DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL="nvlink_flit_errors",
        DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL="nvlink_data_errors",
        DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL="nvlink_replays",
        DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL="nvlink_recoveries",
        DEV_VGPU_LICENSE_STATUS="vgpu_licensed",
    ).items()
}
PROFILING_FIELDS = (
    *("GR_ENGINE_ACTIVE", "SM_ACTIVE", "SM_OCCUPANCY", "DRAM_ACTIVE"),
    *(f"PIPE_{pipe}_ACTIVE" for pipe in ("TENSOR", "FP64", "FP32", "FP16")),
    *("PCIE_TX_BYTES", "PCIE_RX_BYTES", "NVLINK_TX_BYTES", "NVLINK_RX_BYTES"),
)
DCGM_SERIES |= {f"DCGM_FI_PROF_{name}": OTHER_INTERVAL for name in PROFILING_FIELDS}
# The labels that every DCGM series of a GPU carries.
DCGM_LABELS: dict[str, Reference[Section]] = {
    "gpu": text("index"),
    "UUID": text("uuid"),
    "pci_bus_id": text("pci.bus_id"),
    "device": Reference(lambda gpu: f"nvidia{gpu.text('index')}"),
    "modelName": text("name"),
    "DCGM_FI_DRIVER_VERSION": text("driver_version"),
    "DCGM_FI_NVML_VERSION": READINGS["nvml_version"],
    "DCGM_FI_DEV_NAME": text("name"),
    "DCGM_FI_DEV_BRAND": READINGS["brand"],
    "DCGM_FI_DEV_SERIAL": READINGS["serial"],
    "DCGM_FI_DEV_VBIOS_VERSION": READINGS["vbios_version"],
    "DCGM_FI_DEV_OEM_INFOROM_VER": READINGS["oem_inforom"],
    "DCGM_FI_DEV_ECC_INFOROM_VER": READINGS["ecc_inforom"],
    "DCGM_FI_DEV_POWER_INFOROM_VER": READINGS["power_inforom"],
    "DCGM_FI_DEV_INFOROM_IMAGE_VER": READINGS["inforom_image"],
}
INSTANCE_LABELS = {
    "GPU_I_ID": text("GPU Instance ID"),
    "GPU_I_PROFILE": Reference(_instance_profile),
}
OTHER_LABELS = {
    "Hostname": NOT_ABOUT_GPU,
    "simulated": NOT_ABOUT_GPU,
    "err_code": NOT_SHOWN,
    "err_msg": NOT_SHOWN,
}


def compare_dcgm(
    info: Mapping[str, str], series: Mapping[str, Sequence[Sample]], comparer: Comparer
) -> Iterator[Result]:
    by_instance: dict[str | None, dict[str, Sample]] = {}
    for name in DCGM_SERIES:
        for sample in series[name]:
            if sample.labels.get("UUID") == info["uuid"]:
                by_instance.setdefault(sample.labels.get("GPU_I_ID"), {})[name] = sample
    for instance, samples in (by_instance or {None: {}}).items():
        subject = f"GPU {info['gpu']}" + (f" instance {instance}" if instance else "")
        select = partial(gpu_section, info["uuid"], instance)
        for name, reference in DCGM_SERIES.items():
            value = samples[name].value if name in samples else None
            yield comparer.compare(name, subject, value, reference.within(select))
        labels = {key: text for sample in samples.values() for key, text in sample.labels.items()}
        references = DCGM_LABELS | (INSTANCE_LABELS if instance else {}) | OTHER_LABELS
        for label in {**DCGM_LABELS, **labels}:
            known = references.get(label)
            of_label = known.within(select) if known else None
            yield comparer.compare(f"{{{label}}}", subject, labels.get(label) or None, of_label)


def gpu_section(uuid: str, instance: str | None, smi_sample: SmiSample) -> Section:
    return smi_sample.gpu(uuid).of_instance(instance) if instance else smi_sample.gpu(uuid)
