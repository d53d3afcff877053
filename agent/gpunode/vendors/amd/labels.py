"""Node labels under the names of AMD's node labeller and operator, with their values."""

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
    return inventory_labels(described_part(inventory, context.devices))


def inventory_labels(inventory: Inventory) -> dict[str, str]:
    found = feature_labels(inventory.pci_devices) | _features(inventory.pci_devices)
    gpus = [gpu for gpu in inventory.gpus if gpu.topology.traits]
    if not gpus:
        return found
    boards = [gpu.topology.traits for gpu in gpus]
    partitions = [part.traits for gpu in gpus for part in gpu.topology.slices or [gpu.topology]]
    found |= _counted("product-name", (gpu.product for gpu in gpus))
    for names, holders in (((DEVICE_ID, FAMILY), boards), ((VRAM, SIMDS, UNITS), partitions)):
        for name in names:
            found |= _counted(name, (each.get(name) for each in holders))
    firmware = Counter(
        f"{name}.fw.{version}"
        for traits in boards
        for name, version in traits.items()
        if name.startswith(FIRMWARE)
    )
    found |= {BETA + name: str(count) for name, count in firmware.items()}
    return found | {STABLE + name: _clean(text) for name, text in _plain(inventory, gpus).items()}


def described_part(inventory: Inventory, devices: Sequence[Device]) -> Inventory:
    """Returns the inventory with only the GPUs and partitions that `amd.com/gpu` offers.

    If that resource has none, as with `mixed` naming, it has all that are offered under any name.
    """
    offered = {device.id: device.config.resource for device in devices if device.config}
    ids = {key for key, name in offered.items() if name == inventory.resource} or offered.keys()
    gpus = []
    for gpu in inventory.gpus:
        slices = tuple(part for part in gpu.topology.slices if part.id in ids)
        if slices or gpu.id in ids:
            gpus.append(replace(gpu, topology=replace(gpu.topology, slices=slices)))
    return replace(inventory, gpus=tuple(gpus))


def _features(devices: Sequence[PciDevice]) -> dict[str, str]:
    present = {each.device_id for each in devices}
    names = [name for name, device_ids in FEATURES.items() if present & device_ids]
    return {f"feature.node.kubernetes.io/{name}": "true" for name in names}


def _plain(inventory: Inventory, gpus: Sequence[Gpu]) -> dict[str, str]:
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
    counts = Counter(filter(None, (_clean(value or "") for value in values)))
    each = {f"{name}.{value}": str(count) for value, count in counts.items()}
    only = {name: next(iter(counts))} if len(counts) == 1 else {}
    stable = {STABLE + key: value for key, value in (only or each).items()}
    return stable | {BETA + key: value for key, value in (only | each).items()}


def _clean(text: str) -> str:
    """The labeller's clean-up, and then the trimming that it lacks."""
    kept = re.sub(r"[^A-Za-z0-9_.-]", "", re.sub(r"[ /]", "_", text))
    return kept.strip("-_.")[:MAX_LENGTH].rstrip("-_.")
