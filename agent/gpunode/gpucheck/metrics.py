"""Compares the agent's /metrics with nvidia-smi, and reports any series that has no rule."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from gpunode.exporter import catalogue
from gpunode.model import Metric
from gpunode.vendors.nvidia.crosscheck import dcgm
from gpunode.vendors.nvidia.crosscheck.comparison import Comparer, Reference, not_compared
from gpunode.vendors.nvidia.crosscheck.readings import READINGS, text
from gpunode.vendors.nvidia.crosscheck.results import Result
from gpunode.vendors.nvidia.crosscheck.smi import SmiSample

VERDICT = not_compared("it is the agent's health verdict, which the kubelet checks cover")
GPU_SERIES = {
    catalogue.UTILIZATION: READINGS["gpu_utilization_percent"].scaled(0.01),
    catalogue.MEMORY_USED: READINGS["memory_used_bytes"],
    catalogue.MEMORY_SIZE: READINGS["memory_total_bytes"],
    catalogue.POWER: dcgm.DCGM_SERIES["DCGM_FI_DEV_POWER_USAGE"],
    catalogue.TEMPERATURE: READINGS["temperature_celsius"],
}
# The expected value of each label of gpunode_gpu_info.
GPU_INFO = {
    "gpu": text("index"),
    "product": text("name"),
    "serial": READINGS["serial"],
    "pci_address": READINGS["pci_address"],
}
# Each of these metrics is compared as the sum of all its series.
HOST_SERIES: dict[Metric, Reference[SmiSample]] = {
    catalogue.PRESENT: Reference(lambda smi_sample: len(smi_sample.gpus)),
    catalogue.DEVICES: Reference(lambda smi_sample: len(smi_sample.device_ids)),
    catalogue.DRIVER_READY: Reference(lambda smi_sample: int(bool(smi_sample.gpus))),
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
            *(catalogue.PROTECTED, catalogue.HOLDS, catalogue.LAST_HOLD),
            *(catalogue.SOURCE_UP, catalogue.SOURCE_AGE, catalogue.PROBLEM, catalogue.FINDING),
            *(catalogue.REBOOT_SAFE, catalogue.LIMIT_USED, catalogue.LIMIT_SIZE),
            *(catalogue.MAINTENANCE, catalogue.MAINTENANCE_END, catalogue.BUILD_INFO),
            *(catalogue.HOST_INFO, catalogue.SIMULATED),
        ),
        dcgm.NOT_ABOUT_GPU,
    ),
}
OWN_METRICS = (*GPU_SERIES, *HOST_SERIES, catalogue.GPU_INFO, catalogue.DRIVER_INFO)
KNOWN = {*dcgm.DCGM_SERIES, *(metric.name for metric in OWN_METRICS)}
# These series describe the agent's process and Python.
PROCESS_PREFIXES = ("process_", "python_")


def compare_metrics(exposition: str, comparer: Comparer) -> Iterator[Result]:
    series = _parse(exposition)
    for name in sorted(series.keys() - KNOWN):
        reference = dcgm.NOT_ABOUT_GPU if name.startswith(PROCESS_PREFIXES) else None
        yield comparer.compare(name, "", None, reference)
    for metric, of_host in HOST_SERIES.items():
        values = [sample.value for sample in series[metric.name]]
        yield comparer.compare(metric.name, "", sum(values) if values else None, of_host)
    version = next((s.labels["version"] for s in series[catalogue.DRIVER_INFO.name]), None)
    of_driver = text("driver_version").within(lambda smi_sample: smi_sample.host)
    yield comparer.compare(catalogue.DRIVER_INFO.name, "", version, of_driver)
    for info in series[catalogue.GPU_INFO.name]:
        yield from _compare_own(info.labels, series, comparer)
        yield from dcgm.compare_dcgm(info.labels, series, comparer)


def _parse(exposition: str) -> defaultdict[str, list[Sample]]:
    # The TYPE lines are dropped, because the parser renames a counter when it knows the type.
    untyped = "\n".join(line for line in exposition.splitlines() if not line.startswith("#"))
    series: defaultdict[str, list[Sample]] = defaultdict(list)
    for family in text_string_to_metric_families(untyped):
        is_histogram = family.name.startswith(catalogue.ADMISSION.name)
        series[catalogue.ADMISSION.name if is_histogram else family.name] += family.samples
    return series


def _compare_own(
    info: Mapping[str, str], series: Mapping[str, Sequence[Sample]], comparer: Comparer
) -> Iterator[Result]:
    subject, select = f"GPU {info['gpu']}", partial(dcgm.gpu_section, info["uuid"], None)
    for label, reference in GPU_INFO.items():
        name = f"{catalogue.GPU_INFO.name}{{{label}}}"
        yield comparer.compare(name, subject, info.get(label) or None, reference.within(select))
    for metric, reference in GPU_SERIES.items():
        values = (s.value for s in series[metric.name] if s.labels["uuid"] == info["uuid"])
        yield comparer.compare(metric.name, subject, next(values, None), reference.within(select))
