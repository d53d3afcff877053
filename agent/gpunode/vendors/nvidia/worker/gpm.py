"""Reads profiling metrics through NVML's GPU Performance Monitoring (GPM), on Hopper and later."""

import contextlib
import math
import time
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import pynvml

from gpunode.vendors.nvidia.worker.calls import OptionalCalls

METRIC_IDS = {
    "gpm_graphics_percent": pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL,
    "gpm_sm_percent": pynvml.NVML_GPM_METRIC_SM_UTIL,
    "gpm_occupancy_percent": pynvml.NVML_GPM_METRIC_SM_OCCUPANCY,
    "gpm_tensor_percent": pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    "gpm_dram_percent": pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
    "gpm_fp64_percent": pynvml.NVML_GPM_METRIC_FP64_UTIL,
    "gpm_fp32_percent": pynvml.NVML_GPM_METRIC_FP32_UTIL,
    "gpm_fp16_percent": pynvml.NVML_GPM_METRIC_FP16_UTIL,
    "gpm_pcie_tx_mib": pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC,
    "gpm_pcie_rx_mib": pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC,
    "gpm_nvlink_rx_mib": pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC,
    "gpm_nvlink_tx_mib": pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC,
}
# NVML requires two samples to be more than 100 ms apart.
MIN_INTERVAL = 0.11


class Sample:
    """The GPM counters at one moment, and the averages since the previous sample."""

    def __init__(self, handle: Any, instance: int | None) -> None:
        self.buffer = pynvml.nvmlGpmSampleAlloc()
        weakref.finalize(self, _free, self.buffer).atexit = False
        if instance is None:
            pynvml.nvmlGpmSampleGet(handle, self.buffer)
        else:
            pynvml.nvmlGpmMigSampleGet(handle, instance, self.buffer)
        self.taken_at = time.monotonic()
        self.averages: dict[str, float] = {}


class Profiler:
    """Reads one GPU's GPM metrics.

    Each poll's sample is compared with that of the previous poll, so no poll waits for a second
    one.
    """

    def __init__(self) -> None:
        self._is_supported = False
        self._samples: dict[int | None, Sample | None] = {}

    def read(
        self, handle: Any, instances: Sequence[int | None], wanted: Collection[str]
    ) -> dict[int | None, dict[str, float]]:
        """Returns the wanted metrics by GPU instance ID. The ID None stands for the whole GPU."""
        optional, names = OptionalCalls(), [name for name in METRIC_IDS if name in wanted]
        if names and not self._is_supported:
            support = optional(pynvml.nvmlGpmQueryDeviceSupport, handle)
            self._is_supported = bool(support and support.isSupportedDevice)
        sampled = instances if names and self._is_supported else ()
        self._samples = {
            instance: optional(self._next_sample, handle, instance, names) for instance in sampled
        }
        return {
            instance: sample.averages if (sample := self._samples.get(instance)) else {}
            for instance in instances
        }

    def _next_sample(self, handle: Any, instance: int | None, names: Sequence[str]) -> Sample:
        last = self._samples.get(instance)
        if last and time.monotonic() - last.taken_at < MIN_INTERVAL:
            return last
        sample = Sample(handle, instance)
        if last:
            sample.averages = _averages(last, sample, names)
        return sample


def _averages(first: Sample, second: Sample, names: Sequence[str]) -> dict[str, float]:
    request = pynvml.c_nvmlGpmMetricsGet_t(
        pynvml.NVML_GPM_METRICS_GET_VERSION, len(names), first.buffer, second.buffer
    )
    for metric, name in zip(request.metrics, names, strict=False):
        metric.metricId = METRIC_IDS[name]
    pynvml.nvmlGpmMetricsGet(request)
    return {
        name: metric.value
        for metric, name in zip(request.metrics, names, strict=False)
        if not metric.nvmlReturn and math.isfinite(metric.value)
    }


def _free(buffer: Any) -> None:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlGpmSampleFree(buffer)
