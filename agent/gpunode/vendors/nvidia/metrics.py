"""Readings under dcgm-exporter's names, units and labels."""

import math
from collections.abc import Iterator, Mapping, Sequence

from gpunode.config.metrics import DcgmConfig, MetricsConfig
from gpunode.model import EventKind, Gpu, Inventory, Samples, ScrapeContext
from gpunode.vendors.nvidia.fields import MIB, USED_SHARE, XID, Field, chosen_fields
from gpunode.vendors.nvidia.rules import XIDS

XID_SECONDS = 300
MEANINGS = {rule.code: rule.meaning for rule in XIDS} | {"xid.0": "No Error"}
# These differ between instances, so the whole GPU's value may not stand in for one's own.
OF_AN_INSTANCE = ("gpm_", "memory_total", "memory_used", "memory_free", "memory_reserved")
WHOLE_NUMBERS = ("nvlink_kib_per_second",)


def samples(
    inventory: Inventory, config: MetricsConfig, scrape: ScrapeContext
) -> Iterator[Samples]:
    fields = chosen_fields(config.dcgm)
    as_labels = [each for each in fields if each.metric.kind == "label"]
    xids = [each for each in fields if each.meter == XID and each not in as_labels]
    measured = [each for each in fields if each.metric.kind != "label" and each.meter != XID]
    for gpu in inventory.gpus:
        of_gpu = _labels(inventory, gpu, as_labels) | {config.dcgm.hostname_label: scrape.hostname}
        for instance, own_labels, meters in _entities(gpu, config.dcgm, scrape):
            labels = of_gpu | own_labels
            yield Samples(labels, [(each.metric, _value(each, meters)) for each in measured])
            if xids and (number := _xid(gpu, instance, scrape)) is not None:
                meaning = MEANINGS.get(f"xid.{number}", "Unknown Error")
                labels = labels | {"err_code": str(number), "err_msg": meaning}
                yield Samples(labels, [(each.metric, number) for each in xids])


def _labels(inventory: Inventory, gpu: Gpu, fields: Sequence[Field]) -> dict[str, str]:
    known = {"driver_version": inventory.driver.version, "name": gpu.product, "serial": gpu.serial}
    values = {**gpu.meters, **gpu.details, **known}
    return {
        "gpu": str(gpu.index),
        "UUID": gpu.id,
        "pci_bus_id": gpu.pci_address.upper().zfill(16) if gpu.pci_address else "",
        # The index, as dcgm-exporter has it, even where the device node has another number.
        "device": f"nvidia{gpu.index}",
        "modelName": gpu.product or "",
        **{f.metric.name: str(values[f.meter]) for f in fields if values.get(f.meter) is not None},
    }


def _entities(
    gpu: Gpu, config: DcgmConfig, scrape: ScrapeContext
) -> Iterator[tuple[int | None, dict[str, str], Mapping[str, float]]]:
    """The GPU, or each of its GPU instances, with its own labels and meters."""
    slices = gpu.topology.slices
    if not slices or config.mig == "gpus":
        yield None, scrape.pod_labels([gpu.id, *(each.id for each in slices)]), gpu.meters
        return
    of_board = {k: v for k, v in gpu.meters.items() if not k.startswith(OF_AN_INSTANCE)}
    for instance, profile in {each.instance: each.profile for each in slices}.items():
        # A compute instance's profile begins with its own share, as in 1c.3g.20gb.
        labels = {"GPU_I_ID": str(instance), "GPU_I_PROFILE": profile.rpartition("c.")[2]}
        labels |= scrape.pod_labels([gpu.id, *(s.id for s in slices if s.instance == instance)])
        yield instance, labels, {**of_board, **gpu.instance_meters.get(instance, {})}


def _value(field: Field, meters: Mapping[str, float]) -> float | None:
    if field.meter == USED_SHARE:
        usable = meters.get("memory_total_bytes", 0) - meters.get("memory_reserved_bytes", 0)
        used = meters.get("memory_used_bytes")
        return used / usable if used is not None and usable > 0 else None
    if (value := meters.get(field.meter)) is None or field.scale == 1:
        return value
    is_whole = field.scale == 1 / MIB or field.meter in WHOLE_NUMBERS
    return math.floor(value * field.scale) if is_whole else round(value * field.scale, 6)


def _xid(gpu: Gpu, instance: int | None, scrape: ScrapeContext) -> int | None:
    """A harmless Xid never hides a standing one, and one that has passed does not stick."""
    standing = [(each.problem.id, each.instance) for each in gpu.verdicts]
    recent = [
        each
        for each in scrape.history
        if each.gpu_id == gpu.id and scrape.wall_time - each.last_time < XID_SECONDS
        if each.kind is EventKind.EVENT
    ]
    recent.sort(key=lambda each: (each.last_time, each.number), reverse=True)
    for code, place in (*standing, *((each.code, each.instance) for each in recent)):
        number = code.removeprefix("xid.")
        if number.isdecimal() and (place == instance or None in (place, instance)):
            return int(number)
    return 0 if gpu.meters else None
