"""Decides which GPUs make NVML workers crash or hang, so that later workers can skip them."""

from collections.abc import Collection
from dataclasses import replace

from gpunode.util.worker_client import (
    StuckWorkers,
    WorkerCrashedError,
    WorkerError,
    WorkerHungError,
    WorkerKilledError,
    WorkerStoppedError,
)
from gpunode.vendors.nvidia.nvml.client import GpuIndex
from gpunode.vendors.nvidia.nvml.report import STALLED, UNKNOWN, Failure, Identity, NvmlReport


class Isolation:
    """The GPUs that are isolated, which means that the polling worker must not call them."""

    def __init__(self, stuck: StuckWorkers) -> None:
        self._stuck = stuck
        # The failure of each isolated GPU, by its index in NVML's list of `gpu_count` GPUs.
        self.failures: dict[int, Failure] = {}
        self.gpu_count = 0
        # What earlier workers learned, since a worker that skips a GPU cannot identify it.
        self.identities: dict[GpuIndex, Identity] = {}
        self._last_crash: GpuIndex | None = None
        self._last_kill: GpuIndex | None = None
        self.reset_to_stuck_gpus(1)

    @property
    def covers_all_gpus(self) -> bool:
        return 0 < self.gpu_count == len(self.failures)

    def set_gpu_count(self, count: int) -> None:
        """Records NVML's GPU count, unless it is zero. A new count makes all indexes invalid."""
        if count not in (0, self.gpu_count):
            self.gpu_count, self.failures = count, {}

    def add(self, index: int, error: WorkerError) -> None:
        """Isolates a GPU that made a worker fail with this error."""
        if isinstance(error, WorkerHungError):
            self.failures[index] = STALLED
        else:
            self.failures[index] = Failure(UNKNOWN, f"NVML crashes on it, and {error}")

    def keep_only(self, indexes: Collection[int]) -> None:
        """Ends the isolation of every GPU that is not among these."""
        self.failures = {index: why for index, why in self.failures.items() if index in indexes}

    def reset_to_stuck_gpus(self, min_workers: int) -> None:
        """Isolates only the GPUs on which at least this many killed workers have not exited."""
        self.failures = {}
        for gpu in self._stuck.subjects:
            if isinstance(gpu, GpuIndex) and len(self._stuck.pids(gpu)) >= min_workers:
                self.set_gpu_count(gpu.total)
                self.failures[gpu.position] = STALLED

    def record_failure(self, error: WorkerError, gpu: GpuIndex | None) -> bool:
        """Isolates the GPU that a worker was reading, if its failure shows that GPU to be bad.

        Returns whether a new worker is worth trying at once.
        """
        if isinstance(error, WorkerHungError):
            is_proven = may_retry = gpu is not None
        elif isinstance(error, WorkerCrashedError):
            # Another thread may have crashed while this GPU was read, so one crash proves nothing.
            is_proven, may_retry = gpu == self._last_crash, True
            self._last_crash = gpu
        elif isinstance(error, WorkerKilledError):
            # A kill is taken to come from outside, unless it happens twice in a row at the same
            # GPU. The kernel kills a process in which the driver has caused an oops.
            is_proven, may_retry = gpu == self._last_kill, True
            self._last_kill = gpu
        else:
            is_proven, may_retry = False, isinstance(error, WorkerStoppedError)
        if gpu and is_proven:
            self.add(gpu.position, error)
        return may_retry

    def record_success(self) -> None:
        """Notes that a poll has succeeded, so that the next kill is not the second in a row."""
        self._last_kill = None

    def fill_in(self, report: NvmlReport) -> NvmlReport:
        """Returns the report with the identity and the failure of each isolated GPU added."""
        reported = {gpu.identity.uuid for gpu in report.gpus if gpu.identity}
        gpus = []
        for gpu in report.gpus:
            known = self.identities.get(GpuIndex(gpu.index, len(report.gpus)))
            identity = gpu.identity or (known if known and known.uuid not in reported else None)
            failure = self.failures.get(gpu.index, gpu.failure)
            gpus.append(replace(gpu, identity=identity, failure=failure))
        return replace(report, gpus=tuple(gpus))
