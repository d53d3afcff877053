"""Computes metrics with the names, units and labels that dcgm-exporter uses."""

import math
from collections.abc import Iterator, Mapping, Sequence

from gpunode.config.metrics import DcgmConfig, MetricsConfig
from gpunode.model import EventKind, Gpu, Inventory, Samples, ScrapeContext
from gpunode.vendors.nvidia.fields import MIB, USED_SHARE, XID, DcgmField, chosen_fields
from gpunode.vendors.nvidia.rules import XIDS

RECENT_XID_SECONDS = 300
MEANINGS = {rule.code: rule.meaning for rule in XIDS} | {"xid.0": "No Error"}
# Meters with these prefixes differ between GPU instances, so the whole GPU's value must not be
# reported for an instance.
PER_INSTANCE_METERS = ("gpm_", "memory_total", "memory_used", "memory_free", "memory_reserved")
WHOLE_NUMBERS = ("nvlink_kib_per_second",)


def samples(
    inventory: Inventory, config: MetricsConfig, scrape: ScrapeContext
) -> Iterator[Samples]:
    """Yields the configured DCGM fields for each GPU or GPU instance."""
    fields = chosen_fields(config.dcgm)
    label_fields = [field for field in fields if field.metric.kind == "label"]
    xid_fields = [field for field in fields if field.meter == XID and field not in label_fields]
    measured = [field for field in fields if field.metric.kind != "label" and field.meter != XID]
    host_label = {config.dcgm.hostname_label: scrape.hostname}
    for gpu in inventory.gpus:
        gpu_labels = _labels(inventory, gpu, label_fields) | host_label
        for instance, own_labels, meters in _entities(gpu, config.dcgm, scrape):
            labels = gpu_labels | own_labels
            yield Samples(labels, [(field.metric, _value(field, meters)) for field in measured])
            if xid_fields and (number := _current_xid(gpu, instance, scrape)) is not None:
                meaning = MEANINGS.get(f"xid.{number}", "Unknown Error")
                labels = labels | {"err_code": str(number), "err_msg": meaning}
                yield Samples(labels, [(field.metric, number) for field in xid_fields])


def _labels(inventory: Inventory, gpu: Gpu, fields: Sequence[DcgmField]) -> dict[str, str]:
    known = {"driver_version": inventory.driver.version, "name": gpu.product, "serial": gpu.serial}
    values = {**gpu.meters, **gpu.details, **known}
    return {
        "gpu": str(gpu.index),
        "UUID": gpu.id,
        "pci_bus_id": gpu.pci_address.upper().zfill(16) if gpu.pci_address else "",
        # dcgm-exporter uses the index here, even if the device node has another number.
        "device": f"nvidia{gpu.index}",
        "modelName": gpu.product or "",
        **{
            field.metric.name: str(values[field.meter])
            for field in fields
            if values.get(field.meter) is not None
        },
    }


def _entities(
    gpu: Gpu, config: DcgmConfig, scrape: ScrapeContext
) -> Iterator[tuple[int | None, dict[str, str], Mapping[str, float]]]:
    """Yields the ID, labels and meters of each GPU instance, or of the whole GPU with ID None."""
    mig_devices = gpu.topology.slices
    if not mig_devices or config.mig == "gpus":
        yield None, scrape.pod_labels([gpu.id, *(mig.id for mig in mig_devices)]), gpu.meters
        return
    shared = {key: n for key, n in gpu.meters.items() if not key.startswith(PER_INSTANCE_METERS)}
    for instance, profile in {mig.instance: mig.profile for mig in mig_devices}.items():
        # A compute instance's profile begins with its own size, as in 1c.3g.20gb. The label names
        # only the GPU instance's profile.
        labels = {"GPU_I_ID": str(instance), "GPU_I_PROFILE": profile.rpartition("c.")[2]}
        mig_ids = [mig.id for mig in mig_devices if mig.instance == instance]
        labels |= scrape.pod_labels([gpu.id, *mig_ids])
        yield instance, labels, {**shared, **gpu.instance_meters.get(instance, {})}


def _value(field: DcgmField, meters: Mapping[str, float]) -> float | None:
    """Returns a field's value in DCGM's unit, or None if it was not read."""
    if field.meter == USED_SHARE:
        usable = meters.get("memory_total_bytes", 0) - meters.get("memory_reserved_bytes", 0)
        used = meters.get("memory_used_bytes")
        return used / usable if used is not None and usable > 0 else None
    if (value := meters.get(field.meter)) is None or field.scale == 1:
        return value
    is_whole = field.scale == 1 / MIB or field.meter in WHOLE_NUMBERS
    return math.floor(value * field.scale) if is_whole else round(value * field.scale, 6)


def _current_xid(gpu: Gpu, instance: int | None, scrape: ScrapeContext) -> int | None:
    """Returns the Xid of an active fault, otherwise the latest recent Xid, otherwise 0.

    A harmless Xid therefore never hides an active fault, and an old Xid is not reported for ever.
    The result is None instead of 0 if the GPU has no readings.
    """
    active = [(verdict.problem.id, verdict.instance) for verdict in gpu.verdicts]
    recent = [
        event
        for event in scrape.history
        if event.gpu_id == gpu.id and scrape.wall_time - event.last_time < RECENT_XID_SECONDS
        if event.kind is EventKind.EVENT
    ]
    recent.sort(key=lambda event: (event.last_time, event.number), reverse=True)
    for code, affected in (*active, *((event.code, event.instance) for event in recent)):
        number = code.removeprefix("xid.")
        if number.isdecimal() and (affected == instance or None in (affected, instance)):
            return int(number)
    return 0 if gpu.meters else None
