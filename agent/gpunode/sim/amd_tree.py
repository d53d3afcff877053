"""Generates the files that amdgpu and KFD would provide in /sys and /dev."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gpunode.sim.amd_profile import AmdGpu, AmdProfile, table_of
from gpunode.sim.faults import HANG, LOST, Faults
from gpunode.sim.files import BLOCKING, Files, device_directory, pci_files
from gpunode.vendors.amd.kernel import DRI, KFD_NODE, MODULE
from gpunode.vendors.amd.topology import KFD, PLATFORM, XGMI

# Linux reserves these major numbers for experiments, so a node can never reach a real GPU.
KFD_MAJOR, DRM_MAJOR = 123, 124
# card0 belongs to the console of the management controller, and KFD's node 0 is the CPU.
FIRST_CARD, FIRST_RENDER, FIRST_NODE = 1, 128, 1
MAX_PARTITIONS = 8
KFD_IDS = 1000
ANY_CALL = "nvmlDevice*"


@dataclass(frozen=True)
class InstalledGpu:
    """An AMD GPU with the faults applied. As on a real host, it has minors for eight partitions."""

    gpu: AmdGpu
    # Its position among the AMD GPUs, and its position among all GPUs, which faults refer to.
    number: int
    position: int
    effect: str | None

    def minors(self, count: int | None = None) -> range:
        first = self.number * MAX_PARTITIONS
        return range(first, first + (self.gpu.partitions if count is None else count))

    @property
    def drm_minors(self) -> range:
        """Its DRM minors. A GPU that supports partitions has all eight even when unpartitioned."""
        can_divide = "available_compute_partition" in self.gpu.files or self.gpu.partitions > 1
        return self.minors(MAX_PARTITIONS if can_divide else 1)


def install_gpus(
    profile: AmdProfile, first_position: int, faults: Faults
) -> Iterator[InstalledGpu]:
    for number, gpu in enumerate(profile.gpus):
        position = first_position + number
        changes = {f.name: f.text for f in faults.files if f.gpu in (None, position)}
        changes |= {"serial_number": f"9{position:012}"} if position in faults.replaced else {}
        partitions = int(changes.pop("partitions", gpu.partitions))
        if position not in faults.removed:
            gpu = replace(gpu, partitions=partitions, files={**gpu.files, **changes})
            yield InstalledGpu(gpu, number, position, faults.effect_on(ANY_CALL, position))


def amd_files(profile: AmdProfile, gpus: list[InstalledGpu], faults: Faults) -> Files:
    files: Files = {}
    for placed in gpus:
        files |= pci_files(placed.gpu.pci)
    if not profile.gpus or not faults.module_loaded:
        return files
    files[f"sys/module/{MODULE}/initstate"] = "live"
    if profile.driver_version:
        files[f"sys/module/{MODULE}/version"] = profile.driver_version
    bound = [placed for placed in gpus if placed.position not in faults.unlisted]
    listed = [placed for placed in bound if placed.effect != LOST]
    for placed in bound:
        files |= _driver_files(placed)
    topology = dict(_topology(listed))
    generation = zlib.crc32(repr(topology).encode())
    files |= topology | {f"{KFD[1:]}/topology/generation_id": str(generation)}
    for job in faults.jobs:
        for placed in (placed for placed in listed if placed.position == job.gpu):
            kfd_id = KFD_IDS + placed.minors()[job.instance or 0]
            files[f"{KFD[1:]}/proc/{job.pid}/vram_{kfd_id}"] = str(job.memory_bytes)
    return files


def device_nodes(gpus: list[InstalledGpu]) -> dict[str, tuple[int, int]]:
    nodes = {KFD_NODE: (KFD_MAJOR, 0)} if gpus else {}
    for minor in (minor for placed in gpus for minor in placed.drm_minors):
        for name, first in (("card", FIRST_CARD), ("renderD", FIRST_RENDER)):
            nodes[f"{DRI}/{name}{first + minor}"] = DRM_MAJOR, first + minor
    return nodes


def _driver_files(placed: InstalledGpu) -> Files:
    device, table = device_directory(placed.gpu.pci), table_of(placed.gpu)
    files: Files = {f"{device}/driver": Path(f"../../drivers/{MODULE}")}
    if placed.effect in (None, HANG):  # Other effects simulate a reset, in which reads fail.
        files |= {f"{device}/{name}": text for name, text in placed.gpu.files.items()}
        files |= {f"{device}/gpu_metrics": table} if table else {}
    elif placed.effect != LOST:
        files[f"{device}/gpu_busy_percent"] = Path("gpu_busy_percent")
    if placed.effect == HANG:
        files[f"{device}/gpu_metrics"] = BLOCKING
    for partition, minor in enumerate(placed.drm_minors):
        platform = f"{PLATFORM[1:]}/amdgpu_xcp_{minor - placed.number - 1}"
        for name in (f"card{FIRST_CARD + minor}", f"renderD{FIRST_RENDER + minor}"):
            files[f"{platform if partition else device}/drm/{name}/dev"] = ""
    return files


def _topology(gpus: list[InstalledGpu]) -> Iterator[tuple[str, str]]:
    nodes = f"{KFD[1:]}/topology/nodes"
    yield f"{nodes}/0/properties", "cpu_cores_count 64\nsimd_count 0\ndrm_render_minor 0"
    for placed in gpus:
        gpu = placed.gpu
        domain, bus, slot, function = (int(part, 16) for part in re.split("[:.]", gpu.pci.address))
        for partition, minor in enumerate(placed.minors()):
            values = {
                "simd_count": gpu.simd_count,
                "simd_per_cu": gpu.simd_per_cu,
                "gfx_target_version": gpu.gfx_target or 0,
                "domain": domain,
                "location_id": bus << 8 | slot << 3 | function | partition,
                "drm_render_minor": FIRST_RENDER + minor,
            }
            node = f"{nodes}/{FIRST_NODE + minor}"
            yield f"{node}/properties", "\n".join(f"{key} {value}" for key, value in values.items())
            yield f"{node}/gpu_id", str(KFD_IDS + minor)
            if gpu.vram_bytes:
                yield f"{node}/mem_banks/0/properties", f"size_in_bytes {gpu.vram_bytes}"
        hive = [peer for peer in gpus if gpu.xgmi_hive and peer.gpu.xgmi_hive == gpu.xgmi_hive]
        for link, peer in enumerate(hive):
            path = f"{nodes}/{FIRST_NODE + placed.minors()[0]}/io_links/{link}/properties"
            yield path, f"type {XGMI}\nnode_to {FIRST_NODE + peer.minors()[0]}"
