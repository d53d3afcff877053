"""Compares each reading of the NVML worker with nvidia-smi, or says why it cannot be compared."""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter

from gpunode.util.text import version_key
from gpunode.vendors.nvidia.crosscheck.comparison import Comparer, Reference, not_compared
from gpunode.vendors.nvidia.crosscheck.results import CheckState, Group, Result
from gpunode.vendors.nvidia.crosscheck.smi import NotComparableError, Section, SmiSample
from gpunode.vendors.nvidia.fields import FIELDS, MIB, USED_SHARE, XID
from gpunode.vendors.nvidia.nvml.report import GpuReport, Identity, MigDevice, NvmlReport

NUMBER = re.compile(r"P?(-?\d+(?:\.\d+)?)(?:x| \S+)?")
BUS_ID = re.compile(r"([0-9a-f]+):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
YES_NO = {"Yes": True, "No": False}
ON_OFF = {"Enabled": True, "Disabled": False}
FABRIC_STATES = {"Not Started": 1, "In Progress": 2, "Completed": 3}
FABRIC_HEALTH = {"Healthy": 1, "Unhealthy": 2, "Limited Capacity": 3}
RECOVERY_ACTIONS = {"None": 0, "Reset": 1, "Reboot": 2, "Drain P2P": 3, "Drain and Reset": 4}
NOT_SHOWN = not_compared("nvidia-smi does not show it")
OTHER_INTERVAL = not_compared("it is an average over one poll, which nvidia-smi cannot repeat")


def _not_understood(value: str) -> NotComparableError:
    return NotComparableError(f"nvidia-smi's value {value!r} cannot be parsed")


def _parsed(names: tuple[str, ...], parse: Callable[[str], object]) -> Reference[Section]:
    def read(section: Section) -> object:
        if (value := section.text(*names)) is None:
            return None
        try:
            return parse(value)
        except (KeyError, ValueError):
            raise _not_understood(value) from None

    return Reference(read)


def _as_number(value: str) -> float:
    """Returns the number in a value such as `77.67 W`, `16x` or `P0`."""
    if not (match := NUMBER.fullmatch(value)):
        raise _not_understood(value)
    return float(match[1]) if "." in match[1] else int(match[1])


def _as_address(value: str) -> str:
    if not (match := BUS_ID.fullmatch(value.lower())):
        raise _not_understood(value)
    return f"{int(match[1], 16):04x}:{match[2]}"


def _as_cuda_version(value: str) -> int:
    major, minor = map(int, value.split("."))
    return 1000 * major + 10 * minor


def text(*names: str) -> Reference[Section]:
    return _parsed(names, str)


def number(*names: str, tolerance: float = 0) -> Reference[Section]:
    return Reference(_parsed(names, _as_number).read, tolerance)


def choice(meanings: Mapping[str, object], *names: str) -> Reference[Section]:
    return _parsed(names, meanings.__getitem__)


def _throttled_ns(reason: str) -> Reference[Section]:
    return number(f"clocks_event_reasons_counters.{reason}", tolerance=1).scaled(1000)


def _retired_pages(gpu: Section) -> float | None:
    counts = [READINGS[f"pages_retired_{cause}"].read(gpu) for cause in ("single", "double")]
    return None if None in counts else sum(counts)


def _fabric_status(gpu: Section) -> bool | None:
    """Returns whether the GPU joined its fabric. The status is valid only after registration."""
    if gpu.text("Fabric/State") != "Completed":
        raise NotComparableError("the GPU has not registered with a fabric")
    status = gpu.text("Fabric/Status")
    return None if status is None else status == "Success"


def _clique(gpu: Section) -> str | None:
    if gpu.text("Fabric/State") != "Completed" or gpu.text("Fabric/Status") != "Success":
        return None
    cluster = gpu.text("Fabric/ClusterUUID")
    if cluster in (None, str(uuid.UUID(int=0))):
        return None
    return f"{cluster}.{gpu.text('Fabric/CliqueId')}"


def _links(gpu: Section, option: str) -> list[str]:
    if not (lines := gpu.links.get(option)):
        raise NotComparableError(f"`nvidia-smi nvlink {option}` lists no link")
    return list(lines)


def _links_up(gpu: Section) -> int:
    return sum(line.endswith("GB/s") for line in _links(gpu, "-s"))


def _peers(gpu: Section) -> list[str]:
    return [_as_address(line) for line in _links(gpu, "-p") if line != "<inactive>"]


def _link_errors(counter: str) -> Reference[Section]:
    def read(gpu: Section) -> float | None:
        pairs = (line.partition(": ") for line in _links(gpu, "-e"))
        if not (counts := [count for name, _, count in pairs if name == counter]):
            raise NotComparableError(f"`nvidia-smi nvlink -e` has no {counter}")
        return None if "N/A" in counts else sum(map(_as_number, counts))

    return Reference(read, 0)


def _brand(gpu: Section) -> str | None:
    if gpu.values.get("GPU Virtualization Mode/Virtualization Mode") == "VGPU":
        raise NotComparableError("DCGM and nvidia-smi name a vGPU's brand differently")
    return gpu.text("Product Brand")


def _is_licensed(gpu: Section) -> bool | None:
    status = gpu.text("vGPU Software Licensed Product/License Status")
    return None if status is None else status.startswith("Licensed")


def _profile_part(pattern: str, form: Callable[[str], object]) -> Reference[Section]:
    def parse(profile: str) -> object:
        if not (match := re.search(pattern, profile)):
            raise _not_understood(profile)
        return form(match[1])

    return _parsed(("profile",), parse)


# nvidia-smi rounds memory to whole MiB, and power to hundredths of a watt.
MEMORY = {
    "memory_total_bytes": number("memory.total", tolerance=1).scaled(MIB),
    "memory_reserved_bytes": number("memory.reserved", tolerance=1).scaled(MIB),
    "memory_used_bytes": number("memory.used", tolerance=64).scaled(MIB),
    "memory_free_bytes": number("memory.free", tolerance=64).scaled(MIB),
}
HOST_READINGS = {
    "driver_version": text("driver_version"),
    "cuda_version": _parsed(("CUDA UMD Version", "CUDA Version"), _as_cuda_version),
}
# Keyed by the field names in nvml/report.py and the meter names in fields.py.
READINGS: dict[str, Reference[Section]] = {
    "index": number("index"),
    "uuid": text("uuid"),
    "pci_address": _parsed(("pci.bus_id",), _as_address),
    "name": text("name"),
    "serial": text("Serial Number"),
    "minor": number("Minor Number"),
    **MEMORY,
    "temperature_celsius": number("temperature.gpu", tolerance=2),
    "memory_celsius": number("temperature.memory", tolerance=2),
    "power_milliwatts": number("power.draw", tolerance=10).scaled(1000),
    "power_limit_milliwatts": number("power.limit", tolerance=0.01).scaled(1000),
    "energy_millijoules": NOT_SHOWN,
    "fan_percent": number("fan.speed", tolerance=5),
    "performance_state": number("pstate"),
    "gpu_utilization_percent": number("utilization.gpu", tolerance=10),
    "memory_utilization_percent": number("utilization.memory", tolerance=10),
    "encoder_percent": number("utilization.encoder", tolerance=10),
    "decoder_percent": number("utilization.decoder", tolerance=10),
    "sm_clock_mhz": number("clocks.current.sm", tolerance=60),
    "memory_clock_mhz": number("clocks.current.memory", tolerance=10),
    "clock_event_reasons": _parsed(("clocks_throttle_reasons.active",), lambda bits: int(bits, 16)),
    "power_violation_ns": _throttled_ns("sw_power_cap"),
    "sync_boost_violation_ns": _throttled_ns("sync_boost"),
    "thermal_violation_ns": not_compared("nvidia-smi's thermal counters are other fields of NVML"),
    "board_limit_violation_ns": NOT_SHOWN,
    "low_load_violation_ns": NOT_SHOWN,
    "reliability_violation_ns": NOT_SHOWN,
    "persistence_mode": choice(ON_OFF, "persistence_mode"),
    "recovery_action": choice(RECOVERY_ACTIONS, "gpu_recovery_action", "GPU Recovery Action"),
    "uncorrected_ecc_errors": number("ecc.errors.uncorrected.volatile.total"),
    "ecc_single_volatile": number("ecc.errors.corrected.volatile.total"),
    "ecc_double_volatile": number("ecc.errors.uncorrected.volatile.total"),
    "ecc_single_aggregate": number("ecc.errors.corrected.aggregate.total"),
    "ecc_double_aggregate": number("ecc.errors.uncorrected.aggregate.total"),
    "sram_threshold_exceeded": choice(YES_NO, "ECC Errors/Aggregate/SRAM Threshold Exceeded"),
    "unrepairable_memory": choice(YES_NO, "ECC Errors/Unrepairable Memory"),
    "rows_remapped_corrected": number("Remapped Rows/Correctable Error"),
    "rows_remapped_uncorrected": number("Remapped Rows/Uncorrectable Error"),
    "remap_pending": choice(YES_NO, "Remapped Rows/Pending"),
    "remap_failed": choice(YES_NO, "Remapped Rows/Remapping Failure Occurred"),
    "pages_retired_single": number("retired_pages.single_bit_ecc.count"),
    "pages_retired_double": number("retired_pages.double_bit.count"),
    "retired_pages": Reference(_retired_pages, 0),
    "retirement_pending": choice(YES_NO, "retired_pages.pending"),
    "pcie_width": number("pcie.link.width.current"),
    "pcie_max_width": number("pcie.link.width.max"),
    "pcie_generation": number("pcie.link.gen.current"),
    "pcie_replays": number("PCI/Replays Since Reset"),
    # NVML's state 0 is nvidia-smi's N/A.
    "fabric_state": Reference(
        choice(FABRIC_STATES, "Fabric/State").read, convert=lambda state: state or None
    ),
    "fabric_status": Reference(_fabric_status, convert=lambda status: status == 0),
    "fabric_health": choice(FABRIC_HEALTH, "Fabric/Health/Summary"),
    "fabric_health_mask": not_compared("nvidia-smi shows some of its bits as words, not the mask"),
    "clique": Reference(_clique),
    "nvlink_count": Reference(lambda gpu: len(_links(gpu, "-s"))),
    "nvlinks_up": Reference(_links_up),
    "nvlink_peers": Reference(_peers, convert=list),
    "nvlink_replays": _link_errors("Replay Errors"),
    "nvlink_recoveries": _link_errors("Recovery Errors"),
    "nvlink_flit_errors": _link_errors("CRC Errors"),
    "nvlink_data_errors": NOT_SHOWN,
    "nvlink_kib_per_second": OTHER_INTERVAL,
    **{field.meter: OTHER_INTERVAL for field in FIELDS if field.meter.startswith("gpm_")},
    "compute_capability": text("compute_cap"),
    "mig_mode": choice(ON_OFF, "mig.mode.current"),
    "mig_devices": Reference(
        lambda gpu: [device.text("uuid") for device in gpu.mig_devices],
        convert=lambda devices: [device.uuid for device in devices],
    ),
    "vgpu_licensed": Reference(_is_licensed),
    "brand": Reference(_brand),
    "vbios_version": text("vbios_version"),
    "inforom_image": text("inforom.img"),
    "oem_inforom": text("inforom.oem"),
    "ecc_inforom": text("inforom.ecc"),
    "power_inforom": text("inforom.pwr"),
    # nvidia-smi shortens NVML's 13.590.48.01 to 590.48.
    "nvml_version": Reference(
        _parsed(("--version/NVML version",), lambda version: version_key(version)[:2]).read,
        convert=lambda version: version_key(version)[1:3],
    ),
}
# Keyed by the fields of MigDevice. A MIG profile has a name such as 1c.3g.40gb or 1g.10gb+me.
MIG_READINGS: dict[str, Reference[Section]] = {
    "uuid": text("uuid"),
    "index": number("Index"),
    "gpu_instance": number("GPU Instance ID"),
    "compute_instance": number("Compute Instance ID"),
    "gpu_slices": _profile_part(r"(\d+)g\.", int),
    "compute_slices": _profile_part(r"^(\d+)[cg]\.", int),
    "suffix": _profile_part(r"\dgb(.*)", str),
    "name": Reference(text("profile").read, convert=lambda name: name.rpartition(" MIG ")[2]),
    "memory_mib": number("memory.total", tolerance=1),
    "multiprocessors": number("Device Attributes/Shared/Multiprocessor count"),
    "copy_engines": number("Device Attributes/Shared/Copy Engine count"),
    "decoders": number("Device Attributes/Shared/Decoder count"),
    "encoders": number("Device Attributes/Shared/Encoder count"),
    "jpeg_engines": number("Device Attributes/Shared/JPG count"),
    "ofa_engines": number("Device Attributes/Shared/OFA count"),
}


# The worker does not read XID and USED_SHARE, which the exporter computes.
METERS = [field.meter for field in FIELDS if field.meter not in (XID, USED_SHARE, *HOST_READINGS)]
ALL_GPUS = Reference[SmiSample](lambda sample: [gpu.values["uuid"] for gpu in sample.gpus])


def compare_readings(report: NvmlReport, comparer: Comparer) -> Iterator[Result]:
    uuids = [gpu.identity.uuid for gpu in report.gpus if gpu.identity]
    yield comparer.compare("gpus", "", uuids, ALL_GPUS)
    for name, reference in HOST_READINGS.items():
        of_host = reference.within(attrgetter("host"))
        yield comparer.compare(name, "", getattr(report, name), of_host)
    for gpu in report.gpus:
        subject = f"GPU {gpu.index}"
        if gpu.failure or not gpu.identity:
            cause = gpu.failure.message if gpu.failure else "it has no UUID"
            yield Result(Group.READINGS, "all", CheckState.FAULT, f"NVML says: {cause}", subject)
            continue
        for call in gpu.failed_calls:
            yield Result(Group.READINGS, call, CheckState.WARNING, "this NVML call failed", subject)
        yield from _compare_gpu(gpu, gpu.identity, comparer)
        for device in gpu.structure.mig_devices:
            yield from _compare_mig_device(gpu, gpu.identity, device, comparer)


def _compare_gpu(gpu: GpuReport, identity: Identity, comparer: Comparer) -> Iterator[Result]:
    values = {
        **dict.fromkeys(METERS),
        "index": gpu.index,
        **vars(identity),
        **vars(gpu.telemetry),
        **vars(gpu.structure),
        **gpu.meters.numbers,
        **gpu.meters.texts,
    }
    for name, value in values.items():
        known = READINGS.get(name)
        reference = known.within(lambda sample: sample.gpu(identity.uuid)) if known else None
        yield comparer.compare(name, f"GPU {gpu.index}", value, reference)


def _compare_mig_device(
    gpu: GpuReport, identity: Identity, device: MigDevice, comparer: Comparer
) -> Iterator[Result]:
    def select(sample: SmiSample) -> Section:
        for section in sample.gpu(identity.uuid).mig_devices:
            if section.values["uuid"] == device.uuid:
                return section
        raise NotComparableError("nvidia-smi does not list this MIG device")

    subject = f"GPU {gpu.index} MIG device {device.index}"
    meters = gpu.meters.instances.get(str(device.gpu_instance), {})
    for references, values in ((MIG_READINGS, vars(device)), (READINGS, meters)):
        for name, value in values.items():
            known = references.get(name)
            yield comparer.compare(name, subject, value, known.within(select) if known else None)


def devices_of(report: NvmlReport) -> dict[str, tuple[str, int | None]]:
    """Returns each device's name in the report and its GPU's minor number, keyed by UUID."""
    devices = {}
    for gpu in report.gpus:
        if gpu.identity:
            devices[gpu.identity.uuid] = f"GPU {gpu.index}", gpu.identity.minor
            for device in gpu.structure.mig_devices:
                name = f"GPU {gpu.index} MIG device {device.index}"
                devices[device.uuid] = name, gpu.identity.minor
    return devices
