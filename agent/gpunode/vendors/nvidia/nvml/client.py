"""Sends requests to one NVML worker process, and tracks which GPU it is reading."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from gpunode.util.clock import Clock
from gpunode.util.deadline import MAX_DELAY
from gpunode.util.worker_client import StuckWorkers, WorkerProcess
from gpunode.vendors.nvidia.nvml.report import (
    EventBatch,
    Identity,
    NvmlReport,
    NvmlRequest,
    Progress,
    parse_notification,
    parse_report,
)

# Seconds for a worker's first request. That request attaches every GPU, which is slow on a large
# host without persistence mode.
FIRST_DEADLINE = 120
# The CPU time that a worker may spend on one GPU. A healthy GPU takes a few milliseconds.
MAX_GPU_CPU_SECONDS = 3


class GpuIndex(NamedTuple):
    """A GPU's position in NVML's list, together with the length of that list.

    In a list of another length, the same position may belong to another GPU.
    """

    position: int
    total: int


@dataclass(frozen=True)
class Deadlines:
    """How many seconds a worker may take for each step of a request."""

    # For initialising NVML and counting the GPUs.
    start: float
    # For each GPU after that.
    gpu: float


async def ask_worker(
    process: WorkerProcess, deadline: float, request: NvmlRequest | None = None
) -> NvmlReport:
    """Returns one report, within `deadline` seconds in total. Commands use this, not the agent."""
    return parse_report(await process.ask(json.dumps(asdict(request or NvmlRequest())), deadline))


class NvmlWorker:
    """A worker process that has a separate deadline for each GPU.

    The worker announces each GPU before it calls NVML for it. After a crash or a hang,
    `current_gpu` therefore says which GPU it was reading.
    """

    def __init__(
        self,
        command: Sequence[str],
        clock: Clock,
        stuck: StuckWorkers,
        on_events: Callable[[EventBatch], None],
        identities: dict[GpuIndex, Identity],
    ) -> None:
        """The worker adds each GPU that it identifies to `identities`, which outlives it."""
        self._process = WorkerProcess(
            command, clock, on_notification=self._handle_notification, stuck=stuck
        )
        self._on_events = on_events
        self._identities = identities
        self._deadlines = Deadlines(FIRST_DEADLINE, FIRST_DEADLINE)
        self._progress = Progress()
        self._subject: object = None

    @property
    def gpu_count(self) -> int:
        """How many GPUs NVML listed for the latest request, or zero if it has not counted them."""
        return self._progress.count

    @property
    def current_gpu(self) -> GpuIndex | None:
        """The GPU that the worker last began to read, or None if it is not reading one."""
        index = self._progress.index
        return None if index is None else GpuIndex(index, self._progress.count)

    async def ask(
        self,
        request: NvmlRequest,
        deadlines: Deadlines,
        on_delay: Callable[[float], None] | None = None,
        subject: object = None,
    ) -> NvmlReport:
        """Returns the worker's report, or raises WorkerError.

        If the process gets stuck in the kernel, StuckWorkers records it under `subject`, or under
        the current GPU if there is no subject. `on_delay` is told how long a busy host has kept the
        worker from running.
        """
        self._deadlines, self._progress = deadlines, Progress()
        self._subject = self._process.subject = subject
        line = json.dumps(asdict(request))
        return parse_report(await self._process.ask(line, deadlines.start, MAX_DELAY, on_delay))

    async def stop(self) -> None:
        await self._process.stop()

    def _handle_notification(self, data: Any) -> None:
        notification = parse_notification(data)
        if isinstance(notification, EventBatch):
            self._on_events(notification)
            return
        self._progress = notification
        gpu = self.current_gpu
        self._process.subject = self._subject or gpu
        if gpu and notification.identity:
            self._identities[gpu] = notification.identity
        elif notification.count:
            self._process.restart_deadline(self._deadlines.gpu, MAX_GPU_CPU_SECONDS)
        else:
            self._process.restart_deadline(self._deadlines.start)
