"""Node labels with the same names and values as those of AMD's node labeller and operator."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpunode.host.pci import feature_labels
from gpunode.model import Device, Gpu, Inventory, PciDevice
from gpunode.util.labels import MAX_LENGTH
from gpunode.vendors.amd import models
from gpunode.vendors.amd.inventory import DEVICE_ID, FAMILY, MODE, SIMDS, UNITS, VRAM
from gpunode.vendors.amd.report import FIRMWARE
from gpunode.vendors.interface import LabelContext

STABLE, BETA = "amd.com/gpu.", "beta.amd.com/gpu."
FEATURES = {
    "amd-gpu": models.PHYSICAL,
    "amd-vgpu": models.VIRTUAL,
    "amd-gpu-mi210": {0x740F},
    "amd-gpu-mi300x": {0x74A1},
}


def labels(inventory: Inventory, context: LabelContext) -> dict[str, str]:
    """Returns the Node labels for AMD's GPUs."""
    return inventory_labels(_advertised_part(inventory, context.devices))


def inventory_labels(inventory: Inventory) -> dict[str, str]:
    """Returns the labels that describe every GPU and partition in the inventory."""
    found = feature_labels(inventory.pci_devices) | _features(inventory.pci_devices)
    gpus = [gpu for gpu in inventory.gpus if gpu.topology.traits]
    if not gpus:
        return found
    boards = [gpu.topology.traits for gpu in gpus]
    partitions = [part.traits for gpu in gpus for part in gpu.topology.slices or [gpu.topology]]
    found |= _counted("product-name", (gpu.product for gpu in gpus))
    for names, all_traits in (((DEVICE_ID, FAMILY), boards), ((VRAM, SIMDS, UNITS), partitions)):
        for name in names:
            found |= _counted(name, (traits.get(name) for traits in all_traits))
    firmware = Counter(
        f"{name}.fw.{version}"
        for traits in boards
        for name, version in traits.items()
        if name.startswith(FIRMWARE)
    )
    found |= {BETA + name: str(count) for name, count in firmware.items()}
    return found | {
        STABLE + name: _clean(text) for name, text in _host_labels(inventory, gpus).items()
    }


def _advertised_part(inventory: Inventory, devices: Sequence[Device]) -> Inventory:
    """Returns the inventory with only the GPUs and partitions that are advertised as `amd.com/gpu`.

    If there are none, as with `mixed` naming, it keeps all that are advertised under any name.
    """
    resources = {device.id: device.config.resource for device in devices if device.config}
    ids = {key for key, name in resources.items() if name == inventory.resource} or resources.keys()
    gpus = []
    for gpu in inventory.gpus:
        partitions = tuple(partition for partition in gpu.topology.slices if partition.id in ids)
        if partitions or gpu.id in ids:
            gpus.append(replace(gpu, topology=replace(gpu.topology, slices=partitions)))
    return replace(inventory, gpus=tuple(gpus))


def _features(devices: Sequence[PciDevice]) -> dict[str, str]:
    present = {device.device_id for device in devices}
    names = [name for name, device_ids in FEATURES.items() if present & device_ids]
    return {f"feature.node.kubernetes.io/{name}": "true" for name in names}


def _host_labels(inventory: Inventory, gpus: Sequence[Gpu]) -> dict[str, str]:
    texts = {
        "driver-version": inventory.traits.get("version", ""),
        "driver-src-version": inventory.traits.get("srcversion", ""),
    }
    for kind in ("compute", "memory"):
        is_supported = f"{kind}_modes" in gpus[0].topology.traits
        texts[f"{kind}-partitioning-supported"] = str(is_supported).lower()
    modes = {mode for gpu in gpus if (mode := gpu.topology.traits.get(MODE))}
    return texts | {"compute-memory-partition": modes.pop()} if len(modes) == 1 else texts


def _counted(name: str, values: Iterable[str | None]) -> dict[str, str]:
    """Returns the labels for one property: its value if all agree, and a count for each value.

    The stable prefix gets the counts only if the values differ. The beta prefix always gets them.
    """
    counts = Counter(filter(None, (_clean(value or "") for value in values)))
    per_value = {f"{name}.{value}": str(count) for value, count in counts.items()}
    single = {name: next(iter(counts))} if len(counts) == 1 else {}
    stable = {STABLE + key: value for key, value in (single or per_value).items()}
    return stable | {BETA + key: value for key, value in (single | per_value).items()}


def _clean(text: str) -> str:
    """Makes a label value as AMD's labeller does, then trims it, which the labeller does not."""
    kept = re.sub(r"[^A-Za-z0-9_.-]", "", re.sub(r"[ /]", "_", text))
    return kept.strip("-_.")[:MAX_LENGTH].rstrip("-_.")
