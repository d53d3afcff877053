"""Compares each value of the NVML worker's report with nvidia-smi."""

from collections.abc import Iterator
from operator import attrgetter

from gpunode.gpucheck.comparison import Comparer, Reference
from gpunode.gpucheck.references import OF_HOST, OF_MIG_DEVICE, READINGS
from gpunode.gpucheck.results import Group, Result, State
from gpunode.gpucheck.smi_output import Look, NotComparableError, Section
from gpunode.vendors.nvidia.fields import FIELDS, USED_SHARE, XID
from gpunode.vendors.nvidia.nvml.report import GpuReport, Identity, MigDevice, Report

# The exporter works the other two out, and the worker does not read them.
METERS = [field.meter for field in FIELDS if field.meter not in (XID, USED_SHARE, *OF_HOST)]
ALL_GPUS = Reference[Look](lambda look: [gpu.values["uuid"] for gpu in look.gpus])


def compare_readings(report: Report, comparer: Comparer) -> Iterator[Result]:
    uuids = [gpu.identity.uuid for gpu in report.gpus if gpu.identity]
    yield comparer.compare("gpus", "", uuids, ALL_GPUS)
    for name, reference in OF_HOST.items():
        yield comparer.compare(
            name, "", getattr(report, name), reference.within(attrgetter("host"))
        )
    for gpu in report.gpus:
        subject = f"GPU {gpu.index}"
        if gpu.failure or not gpu.identity:
            cause = gpu.failure.message if gpu.failure else "it has no UUID"
            yield Result(Group.READINGS, "all", State.FAULT, f"NVML says: {cause}", subject)
            continue
        for call in gpu.failed_calls:
            yield Result(Group.READINGS, call, State.WARNING, "this call to NVML failed", subject)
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
        reference = known.within(lambda look: look.gpu(identity.uuid)) if known else None
        yield comparer.compare(name, f"GPU {gpu.index}", value, reference)


def _compare_mig_device(
    gpu: GpuReport, identity: Identity, device: MigDevice, comparer: Comparer
) -> Iterator[Result]:
    def select(look: Look) -> Section:
        for section in look.gpu(identity.uuid).mig_devices:
            if section.values["uuid"] == device.uuid:
                return section
        raise NotComparableError("nvidia-smi does not list this MIG device")

    subject = f"GPU {gpu.index} MIG device {device.index}"
    meters = gpu.meters.instances.get(str(device.gpu_instance), {})
    for references, values in ((OF_MIG_DEVICE, vars(device)), (READINGS, meters)):
        for name, value in values.items():
            known = references.get(name)
            yield comparer.compare(name, subject, value, known.within(select) if known else None)
