"""How one GPU is built, divided and linked, read in the worker."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

import pynvml

from gpunode.vendors.nvidia.nvml.report import FABRIC_COMPLETED, MigDevice, Structure
from gpunode.vendors.nvidia.worker.calls import Calls, if_offered, pci_address
from gpunode.vendors.nvidia.worker.telemetry import nvlinks_up, read_fabric

# What sets a kind of GPU instance apart from the plain one of its size.
SUFFIXES = {
    pynvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV1: "+me",
    pynvml.NVML_GPU_INSTANCE_PROFILE_2_SLICE_REV1: "+me",
    pynvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE_ALL_ME: "+me.all",
    pynvml.NVML_GPU_INSTANCE_PROFILE_2_SLICE_ALL_ME: "+me.all",
    pynvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE_NO_ME: "-me",
    pynvml.NVML_GPU_INSTANCE_PROFILE_2_SLICE_NO_ME: "-me",
    pynvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE_GFX: "+gfx",
    pynvml.NVML_GPU_INSTANCE_PROFILE_2_SLICE_GFX: "+gfx",
    pynvml.NVML_GPU_INSTANCE_PROFILE_3_SLICE_GFX: "+gfx",
    pynvml.NVML_GPU_INSTANCE_PROFILE_4_SLICE_GFX: "+gfx",
}


def read_structure(handle: Any) -> Structure:
    """Raises if MIG cannot be read, since a guess would offer pods what is not there."""
    optional = Calls()
    capability = optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    clique = optional(_read_clique, handle)
    peers = optional(_read_peers, handle)
    modes = if_offered(pynvml.nvmlDeviceGetMigMode, handle)
    is_partitioned = modes and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    return Structure(
        compute_capability=capability and "{}.{}".format(*capability),
        clique=clique,
        nvlink_peers=peers or (),
        mig_mode=is_partitioned,
        mig_devices=tuple(_read_mig_devices(handle)) if is_partitioned else (),
    )


def _read_clique(handle: Any) -> str | None:
    fabric = read_fabric(handle)
    cluster = uuid.UUID(bytes=bytes(fabric.clusterUuid))
    has_joined = fabric.state == FABRIC_COMPLETED and not fabric.status and cluster.int
    return f"{cluster}.{fabric.cliqueId}" if has_joined else None


def _read_peers(handle: Any) -> tuple[str, ...]:
    ends = (pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link) for link in nvlinks_up(handle))
    return tuple(filter(None, map(pci_address, ends)))


def _read_mig_devices(handle: Any) -> Iterator[MigDevice]:
    suffixes = _suffixes_by_profile_id(handle)
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        # An empty place, or a device that is destroyed as we read it.
        with contextlib.suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_InvalidArgument):
            device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
            instance = pynvml.nvmlDeviceGetGpuInstanceId(device)
            attributes = pynvml.nvmlDeviceGetAttributes(device)
            yield MigDevice(
                uuid=pynvml.nvmlDeviceGetUUID(device),
                index=index,
                gpu_instance=instance,
                compute_instance=pynvml.nvmlDeviceGetComputeInstanceId(device),
                gpu_slices=attributes.gpuInstanceSliceCount,
                compute_slices=attributes.computeInstanceSliceCount,
                memory_mib=attributes.memorySizeMB,
                suffix=suffixes.get(if_offered(_read_profile_id, handle, instance), ""),
                name=if_offered(pynvml.nvmlDeviceGetName, device),
                multiprocessors=attributes.multiprocessorCount,
                copy_engines=attributes.sharedCopyEngineCount,
                decoders=attributes.sharedDecoderCount,
                encoders=attributes.sharedEncoderCount,
                jpeg_engines=attributes.sharedJpegCount,
                ofa_engines=attributes.sharedOfaCount,
            )


def _suffixes_by_profile_id(handle: Any) -> dict[int, str]:
    return {
        info.id: suffix
        for kind, suffix in SUFFIXES.items()
        if (info := if_offered(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, handle, kind, 1))
    }


def _read_profile_id(handle: Any, instance: int) -> int:
    info = pynvml.nvmlGpuInstanceGetInfo(pynvml.nvmlDeviceGetGpuInstanceById(handle, instance))
    return int(info.profileId)
