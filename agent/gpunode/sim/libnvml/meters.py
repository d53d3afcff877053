"""The simulated NVML functions that only the metrics and `gpunode who` use."""

import ctypes
import math
import time
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_uint, c_void_p
from typing import Any

import pynvml

from gpunode.sim.host import SimulatedHost
from gpunode.sim.libnvml.exports import OUT, TEXT, Device, copy_text, export, require, supported
from gpunode.sim.libnvml.mig import MigFunctions
from gpunode.sim.profile import SimulatedGpu
from gpunode.vendors.nvidia.nvml.report import WHOLE_GPU
from gpunode.vendors.nvidia.worker.gpm import METRIC_IDS
from gpunode.vendors.nvidia.worker.meters import BRANDS, INFOROMS

MIN_SAMPLE_INTERVAL = 0.1


class MeterFunctions(MigFunctions):
    """The metrics functions, with the profiling samples that they have taken."""

    def __init__(self, host: SimulatedHost, gpus: Sequence[SimulatedGpu]) -> None:
        super().__init__(host, gpus)
        # The time and the values of each profiling sample, keyed by its handle.
        self._samples: dict[int, tuple[float, Mapping[str, float]]] = {}

    @export(Device, OUT, OUT)
    def nvmlDeviceGetEncoderUtilization(self, gpu: SimulatedGpu, out: Any, _period: Any) -> None:
        out[0] = _integer(gpu, "encoder_percent")

    @export(Device, OUT, OUT)
    def nvmlDeviceGetDecoderUtilization(self, gpu: SimulatedGpu, out: Any, _period: Any) -> None:
        out[0] = _integer(gpu, "decoder_percent")

    @export(Device, OUT)
    def nvmlDeviceGetPcieReplayCounter(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = _integer(gpu, "pcie_replays")

    @export(Device, OUT)
    def nvmlDeviceGetPowerManagementLimit(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = _integer(gpu, "power_limit_milliwatts")

    @export(Device, OUT)
    def nvmlDeviceGetFanSpeed(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = _integer(gpu, "fan_percent")

    @export(Device, OUT)
    def nvmlDeviceGetPerformanceState(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = _integer(gpu, "performance_state")

    @export(Device, POINTER(pynvml.c_nvmlGridLicensableFeatures_v4_t))
    def nvmlDeviceGetGridLicensableFeatures_v4(self, gpu: SimulatedGpu, out: Any) -> None:
        if "vgpu_licensed" in gpu.meters.numbers:
            out.contents.isGridLicenseSupported = out.contents.licensableFeaturesCount = 1
            out.contents.gridLicensableFeatures[0].featureState = _integer(gpu, "vgpu_licensed")

    @export(*TEXT)
    def nvmlSystemGetNVMLVersion(self, buffer: int, size: int) -> None:
        copy_text(self.gpus[0].meters.texts.get("nvml_version"), buffer, size)

    @export(Device, OUT)
    def nvmlDeviceGetBrand(self, gpu: SimulatedGpu, out: Any) -> None:
        out[0] = supported({v: k for k, v in BRANDS.items()}.get(gpu.meters.texts.get("brand", "")))

    @export(Device, *TEXT)
    def nvmlDeviceGetVbiosVersion(self, gpu: SimulatedGpu, buffer: int, size: int) -> None:
        copy_text(gpu.meters.texts.get("vbios_version"), buffer, size)

    @export(Device, *TEXT)
    def nvmlDeviceGetInforomImageVersion(self, gpu: SimulatedGpu, buffer: int, size: int) -> None:
        copy_text(gpu.meters.texts.get("inforom_image"), buffer, size)

    @export(Device, c_uint, *TEXT)
    def nvmlDeviceGetInforomVersion(
        self, gpu: SimulatedGpu, kind: int, buffer: int, size: int
    ) -> None:
        name = {number: name for name, number in INFOROMS.items()}[kind]
        copy_text(gpu.meters.texts.get(name), buffer, size)

    @export(Device, POINTER(pynvml.c_nvmlGpmSupport_t))
    def nvmlGpmQueryDeviceSupport(self, gpu: SimulatedGpu, out: Any) -> None:
        meters = gpu.meters.numbers, *gpu.meters.instances.values()
        out.contents.isSupportedDevice = any(values.keys() & METRIC_IDS for values in meters)

    @export(c_void_p)
    def nvmlGpmSampleAlloc(self, out: int) -> None:
        handle = c_void_p.from_address(out).value = max(self._samples, default=0) + 1
        self._samples[handle] = math.nan, {}

    @export(c_void_p)
    def nvmlGpmSampleFree(self, handle: int) -> None:
        del self._samples[handle]

    @export(Device, c_void_p)
    def nvmlGpmSampleGet(self, gpu: SimulatedGpu, handle: int) -> None:
        self._samples[handle] = time.monotonic(), gpu.meters.numbers

    @export(Device, c_uint, c_void_p)
    def nvmlGpmMigSampleGet(self, gpu: SimulatedGpu, instance: int, handle: int) -> None:
        self._samples[handle] = time.monotonic(), gpu.meters.instances.get(str(instance), {})

    @export(POINTER(pynvml.c_nvmlGpmMetricsGet_t))
    def nvmlGpmMetricsGet(self, pointer: Any) -> None:
        request = pointer.contents
        samples = request.sample1, request.sample2
        handles = (ctypes.cast(sample, c_void_p).value for sample in samples)
        (before, _), (after, meters) = (self._samples[handle or 0] for handle in handles)
        require(after - before > MIN_SAMPLE_INTERVAL, pynvml.NVML_ERROR_INVALID_ARGUMENT)
        names = {number: name for name, number in METRIC_IDS.items()}
        for metric in request.metrics[: request.numMetrics]:
            metric.value = meters.get(names[metric.metricId], math.nan)

    @export(Device, OUT, c_void_p)
    def nvmlDeviceGetComputeRunningProcesses_v3(
        self, gpu: SimulatedGpu, count: Any, address: int | None
    ) -> None:
        jobs = [job for job in self._host.faults.jobs if job.gpu == self.position_of(gpu)]
        room, count[0] = count[0], len(jobs)
        require(room >= len(jobs), pynvml.NVML_ERROR_INSUFFICIENT_SIZE)
        for position, job in enumerate(jobs):
            out = (pynvml.c_nvmlProcessInfo_v3_t * room).from_address(address)[position]
            out.pid, out.usedGpuMemory = job.pid, job.memory_bytes
            out.gpuInstanceId = WHOLE_GPU if job.instance is None else job.instance


def _integer(gpu: SimulatedGpu, meter: str) -> int:
    return int(supported(gpu.meters.numbers.get(meter)))
