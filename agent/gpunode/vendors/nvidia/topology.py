"""NVML's account of a GPU's structure, in the terms that every vendor shares."""

import math
from collections import Counter
from collections.abc import Mapping

from gpunode.model import GpuTopology, Partition
from gpunode.vendors.nvidia.nvml.report import GpuReport, MigDevice

# The names of a GPU's traits.
COMPUTE_CAPABILITY, CLIQUE, MIG_CAPABLE = "compute_capability", "clique", "mig_capable"

# By a GPU's minor number, its GPU instance, and its compute instance or None.
CapabilityNodes = Mapping[tuple[int, int, int | None], str]


def makeup(gpu: GpuReport, minor: int | None, capabilities: CapabilityNodes) -> GpuTopology:
    structure = gpu.structure
    traits = {
        COMPUTE_CAPABILITY: structure.compute_capability,
        CLIQUE: structure.clique,
        MIG_CAPABLE: None if structure.mig_mode is None else "true",
    }
    memory = gpu.telemetry.memory_total_bytes
    return GpuTopology(
        is_partitioned=bool(structure.mig_mode),
        slices=tuple(_slice(each, memory, minor, capabilities) for each in structure.mig_devices),
        peers=dict(Counter(structure.nvlink_peers)),
        traits={name: value for name, value in traits.items() if value},
    )


def profile_name(device: MigDevice, gpu_memory_bytes: int | None) -> str:
    """As NVIDIA's plugin works it out: in eighths of the GPU's nominal size."""
    # The driver may keep a divided GPU's size from us, and then its own name for the slice serves.
    if not gpu_memory_bytes and " MIG " in (device.name or ""):
        return (device.name or "").rpartition(" MIG ")[2]
    gigabytes = device.memory_mib / 1024
    if gpu_memory_bytes:
        eighths = math.ceil(8 * (device.memory_mib << 20) / gpu_memory_bytes)
        gigabytes = eighths / 8 * math.ceil(gpu_memory_bytes / 2**30)
    compute = "" if device.compute_slices == device.gpu_slices else f"{device.compute_slices}c."
    return f"{compute}{device.gpu_slices}g.{int(gigabytes + 0.5)}gb{device.suffix}"


def _slice(
    device: MigDevice, gpu_memory: int | None, minor: int | None, capabilities: CapabilityNodes
) -> Partition:
    nodes = [
        capabilities.get((minor or 0, device.gpu_instance, part), "")
        for part in (None, device.compute_instance)
    ]
    # Under the names that the labels give them.
    traits = {
        "memory": device.memory_mib,
        "multiprocessors": device.multiprocessors,
        "slices.gi": device.gpu_slices,
        "slices.ci": device.compute_slices,
        "engines.copy": device.copy_engines,
        "engines.decoder": device.decoders,
        "engines.encoder": device.encoders,
        "engines.jpeg": device.jpeg_engines,
        "engines.ofa": device.ofa_engines,
    }
    return Partition(
        device.uuid,
        device.index,
        device.gpu_instance,
        profile_name(device, gpu_memory),
        tuple(nodes) if all(nodes) else (),
        {name: str(value) for name, value in traits.items()},
        is_profile_guessed=not gpu_memory and " MIG " not in (device.name or ""),
    )
