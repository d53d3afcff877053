"""Reads one GPU's compute capability, NVLink connections and MIG devices."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

import pynvml

from gpunode.vendors.nvidia.nvml.report import FABRIC_COMPLETED, MigDevice, Structure
from gpunode.vendors.nvidia.worker.calls import OptionalCalls, if_supported, pci_address
from gpunode.vendors.nvidia.worker.telemetry import nvlinks_up, read_fabric

# The suffix that distinguishes a MIG profile from the basic profile of the same size.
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
    """Returns a GPU's structure.

    It raises if the MIG state cannot be read, since a guess could advertise devices that do not
    exist.
    """
    optional = OptionalCalls()
    capability = optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    clique = optional(_read_clique, handle)
    peers = optional(_read_peers, handle)
    modes = if_supported(pynvml.nvmlDeviceGetMigMode, handle)
    is_partitioned = modes and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    return Structure(
        compute_capability=capability and "{}.{}".format(*capability),
        clique=clique,
        nvlink_peers=peers or (),
        mig_mode=is_partitioned,
        mig_devices=tuple(_read_mig_devices(handle)) if is_partitioned else (),
    )


def _read_clique(handle: Any) -> str | None:
    """Returns the GPU's NVLink clique as CLUSTER_UUID.CLIQUE_ID, if it has joined a fabric."""
    fabric = read_fabric(handle)
    cluster = uuid.UUID(bytes=bytes(fabric.clusterUuid))
    has_joined = fabric.state == FABRIC_COMPLETED and not fabric.status and cluster.int
    return f"{cluster}.{fabric.cliqueId}" if has_joined else None


def _read_peers(handle: Any) -> tuple[str, ...]:
    remotes = (pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link) for link in nvlinks_up(handle))
    return tuple(filter(None, map(pci_address, remotes)))


def _read_mig_devices(handle: Any) -> Iterator[MigDevice]:
    suffixes = _suffixes_by_profile_id(handle)
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        # These errors mean that the index is unused, or that the device was just destroyed.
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
                suffix=suffixes.get(if_supported(_read_profile_id, handle, instance), ""),
                name=if_supported(pynvml.nvmlDeviceGetName, device),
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
        if (info := if_supported(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, handle, kind, 1))
    }


def _read_profile_id(handle: Any, instance: int) -> int:
    info = pynvml.nvmlGpuInstanceGetInfo(pynvml.nvmlDeviceGetGpuInstanceById(handle, instance))
    return int(info.profileId)
