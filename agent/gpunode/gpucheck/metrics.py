"""Compares the scraped series, and the labels that they carry, with nvidia-smi."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from gpunode.exporter import catalogue
from gpunode.gpucheck.comparison import Comparer, Reference, not_compared
from gpunode.gpucheck.references import NOT_SHOWN, READINGS, number, text
from gpunode.gpucheck.results import Result
from gpunode.gpucheck.smi_output import Look, Section
from gpunode.model import Metric
from gpunode.vendors.nvidia.fields import MIB

Labels = Mapping[str, str]
OF_THE_AGENT = not_compared("it describes the agent, kubelet or the host, not the GPU")
VERDICT = not_compared("it is the agent's own verdict, which the kubelet checks cover")


def _used_share(gpu: Section) -> float | None:
    used, free = (number(f"memory.{part}").read(gpu) for part in ("used", "free"))
    return None if used is None or free is None else used / ((used + free) or 1)


def _mebibytes(meter: str) -> Reference[Section]:
    return READINGS[meter].scaled(1 / MIB)


def _instance_profile(gpu: Section) -> str:
    return gpu.values["profile"].rpartition("c.")[2]


# In the units that DCGM documents. Nothing here comes from fields.py, so that a wrong meter or
# scale there shows as a difference.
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
        DEV_FB_USED_PERCENT=Reference(_used_share, slack=0.01),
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
        PROF_GR_ENGINE_ACTIVE="gpm_graphics_percent",
        PROF_SM_ACTIVE="gpm_sm_percent",
        PROF_SM_OCCUPANCY="gpm_occupancy_percent",
        PROF_PIPE_TENSOR_ACTIVE="gpm_tensor_percent",
        PROF_DRAM_ACTIVE="gpm_dram_percent",
        PROF_PIPE_FP64_ACTIVE="gpm_fp64_percent",
        PROF_PIPE_FP32_ACTIVE="gpm_fp32_percent",
        PROF_PIPE_FP16_ACTIVE="gpm_fp16_percent",
        PROF_PCIE_TX_BYTES="gpm_pcie_tx_mib",
        PROF_PCIE_RX_BYTES="gpm_pcie_rx_mib",
        PROF_NVLINK_TX_BYTES="gpm_nvlink_tx_mib",
        PROF_NVLINK_RX_BYTES="gpm_nvlink_rx_mib",
    ).items()
}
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
    "Hostname": OF_THE_AGENT,
    "simulated": OF_THE_AGENT,
    "err_code": NOT_SHOWN,
    "err_msg": NOT_SHOWN,
}
GPU_SERIES = {
    catalogue.UTILIZATION: READINGS["gpu_utilization_percent"].scaled(0.01),
    catalogue.MEMORY_USED: READINGS["memory_used_bytes"],
    catalogue.MEMORY_SIZE: READINGS["memory_total_bytes"],
    catalogue.POWER: DCGM_SERIES["DCGM_FI_DEV_POWER_USAGE"],
    catalogue.TEMPERATURE: READINGS["temperature_celsius"],
}
# By the labels of gpunode_gpu_info.
GPU_INFO = {
    "gpu": text("index"),
    "product": text("name"),
    "serial": READINGS["serial"],
    "pci_address": READINGS["pci_address"],
}
# Each stands for the sum of its series.
HOST_SERIES: dict[Metric, Reference[Look]] = {
    catalogue.PRESENT: Reference(lambda look: len(look.gpus)),
    catalogue.DEVICES: Reference(lambda look: len(look.device_ids)),
    catalogue.DRIVER_READY: Reference(lambda look: int(bool(look.gpus))),
    **dict.fromkeys(
        (catalogue.EXPECTED, catalogue.ON_BUS),
        not_compared("it counts the PCI bus, of which nvidia-smi may see only a part"),
    ),
    **dict.fromkeys(
        (
            *(catalogue.HEALTHY, catalogue.ALLOCATABLE, catalogue.HEALTHY_DEVICES),
            *(catalogue.GPU_HEALTHY, catalogue.GPU_HEALTH, catalogue.VERDICT, catalogue.EVENTS),
        ),
        VERDICT,
    ),
    **dict.fromkeys(
        (
            *(catalogue.ALLOCATED, catalogue.ALLOCATED_DEVICES, catalogue.ALLOCATION),
            *(catalogue.CONNECTED, catalogue.ALLOCATIONS, catalogue.ADMISSION, catalogue.PUBLISHED),
            *(catalogue.SOURCE_UP, catalogue.SOURCE_AGE, catalogue.PROBLEM, catalogue.FINDING),
            *(catalogue.REBOOT_SAFE, catalogue.LIMIT_USED, catalogue.LIMIT_SIZE),
            *(catalogue.MAINTENANCE, catalogue.MAINTENANCE_END, catalogue.BUILD_INFO),
            *(catalogue.HOST_INFO, catalogue.SIMULATED),
        ),
        OF_THE_AGENT,
    ),
}
KNOWN = {
    *DCGM_SERIES,
    *(each.name for each in (*GPU_SERIES, *HOST_SERIES, catalogue.GPU_INFO, catalogue.DRIVER_INFO)),
}
# prometheus_client's own series about the process and Python.
OF_THE_PROCESS = ("process_", "python_")


def compare_metrics(exposition: str, comparer: Comparer) -> Iterator[Result]:
    series = _parse(exposition)
    for name in sorted(series.keys() - KNOWN):
        reference = OF_THE_AGENT if name.startswith(OF_THE_PROCESS) else None
        yield comparer.compare(name, "", None, reference)
    for metric, of_host in HOST_SERIES.items():
        values = [sample.value for sample in series[metric.name]]
        yield comparer.compare(metric.name, "", sum(values) if values else None, of_host)
    version = next((s.labels["version"] for s in series[catalogue.DRIVER_INFO.name]), None)
    of_driver = text("driver_version").within(lambda look: look.host)
    yield comparer.compare(catalogue.DRIVER_INFO.name, "", version, of_driver)
    for info in series[catalogue.GPU_INFO.name]:
        yield from _compare_own(info.labels, series, comparer)
        yield from _compare_dcgm(info.labels, series, comparer)


def _parse(exposition: str) -> defaultdict[str, list[Sample]]:
    # Without its type, the parser leaves the name of a counter as it is.
    untyped = "\n".join(line for line in exposition.splitlines() if not line.startswith("#"))
    series: defaultdict[str, list[Sample]] = defaultdict(list)
    for family in text_string_to_metric_families(untyped):
        is_histogram = family.name.startswith(catalogue.ADMISSION.name)
        series[catalogue.ADMISSION.name if is_histogram else family.name] += family.samples
    return series


def _compare_own(
    info: Labels, series: Mapping[str, Sequence[Sample]], comparer: Comparer
) -> Iterator[Result]:
    subject, select = f"GPU {info['gpu']}", partial(_section, info["uuid"], None)
    for label, reference in GPU_INFO.items():
        name = f"{catalogue.GPU_INFO.name}{{{label}}}"
        yield comparer.compare(name, subject, info.get(label) or None, reference.within(select))
    for metric, reference in GPU_SERIES.items():
        values = (s.value for s in series[metric.name] if s.labels["uuid"] == info["uuid"])
        yield comparer.compare(metric.name, subject, next(values, None), reference.within(select))


def _compare_dcgm(
    info: Labels, series: Mapping[str, Sequence[Sample]], comparer: Comparer
) -> Iterator[Result]:
    by_instance: dict[str | None, dict[str, Sample]] = {}
    for name in DCGM_SERIES:
        for sample in series[name]:
            if sample.labels.get("UUID") == info["uuid"]:
                by_instance.setdefault(sample.labels.get("GPU_I_ID"), {})[name] = sample
    for instance, samples in (by_instance or {None: {}}).items():
        subject = f"GPU {info['gpu']}" + (f" instance {instance}" if instance else "")
        select = partial(_section, info["uuid"], instance)
        for name, reference in DCGM_SERIES.items():
            value = samples[name].value if name in samples else None
            yield comparer.compare(name, subject, value, reference.within(select))
        labels = {key: text for sample in samples.values() for key, text in sample.labels.items()}
        references = DCGM_LABELS | (INSTANCE_LABELS if instance else {}) | OTHER_LABELS
        for label in {**DCGM_LABELS, **labels}:
            known = references.get(label)
            of_label = known.within(select) if known else None
            yield comparer.compare(f"{{{label}}}", subject, labels.get(label) or None, of_label)


def _section(uuid: str, instance: str | None, look: Look) -> Section:
    return look.gpu(uuid).of_instance(instance) if instance else look.gpu(uuid)
