"""Converts NVML's description of a GPU's structure to the vendor-neutral GpuTopology."""

import math
from collections import Counter
from collections.abc import Mapping

from gpunode.model import GpuTopology, Partition
from gpunode.vendors.nvidia.nvml.report import GpuReport, MigDevice

# The keys of a GPU's traits. The ledger stores them.
COMPUTE_CAPABILITY, CLIQUE, MIG_CAPABLE = "compute_capability", "clique", "mig_capable"

# The capability node of each MIG instance. A key is a GPU's minor number, a GPU instance ID, and a
# compute instance ID, which is None for the GPU instance itself.
CapabilityNodes = Mapping[tuple[int, int, int | None], str]


def gpu_topology(gpu: GpuReport, minor: int | None, capabilities: CapabilityNodes) -> GpuTopology:
    """Returns a GPU's MIG devices, NVLink peers and traits."""
    structure = gpu.structure
    traits = {
        COMPUTE_CAPABILITY: structure.compute_capability,
        CLIQUE: structure.clique,
        MIG_CAPABLE: None if structure.mig_mode is None else "true",
    }
    memory = gpu.telemetry.memory_total_bytes
    return GpuTopology(
        is_partitioned=bool(structure.mig_mode),
        slices=tuple(
            _partition(device, memory, minor, capabilities) for device in structure.mig_devices
        ),
        peers=dict(Counter(structure.nvlink_peers)),
        traits={name: value for name, value in traits.items() if value},
    )


def profile_name(device: MigDevice, gpu_memory_bytes: int | None) -> str:
    """Returns a MIG device's profile name, such as 3g.20gb, as NVIDIA's plugin computes it.

    The memory is rounded up to eighths of the GPU's nominal size.
    """
    # The driver may not report the memory size of a GPU with MIG on. Its own name for the MIG
    # device is then used.
    if not gpu_memory_bytes and " MIG " in (device.name or ""):
        return (device.name or "").rpartition(" MIG ")[2]
    gigabytes = device.memory_mib / 1024
    if gpu_memory_bytes:
        eighths = math.ceil(8 * (device.memory_mib << 20) / gpu_memory_bytes)
        gigabytes = eighths / 8 * math.ceil(gpu_memory_bytes / 2**30)
    compute = "" if device.compute_slices == device.gpu_slices else f"{device.compute_slices}c."
    return f"{compute}{device.gpu_slices}g.{int(gigabytes + 0.5)}gb{device.suffix}"


def _partition(
    device: MigDevice, gpu_memory: int | None, minor: int | None, capabilities: CapabilityNodes
) -> Partition:
    nodes = [
        capabilities.get((minor or 0, device.gpu_instance, compute_instance), "")
        for compute_instance in (None, device.compute_instance)
    ]
    # These keys become the last part of label names.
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
