"""The agent's side of one NVML worker process."""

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
    NvmlRequest,
    Progress,
    Report,
    parse_news,
    parse_report,
)

# The first call attaches every GPU, which is slow on a big host without persistence mode.
FIRST_DEADLINE = 120
# A sound GPU is read with some milliseconds of CPU time.
MAX_GPU_CPU_SECONDS = 3


class GpuIndex(NamedTuple):
    """A GPU's place in NVML's list. In a list of another length, it may be another GPU's."""

    position: int
    total: int


@dataclass(frozen=True)
class Deadlines:
    # Until NVML has counted the GPUs.
    start: float
    # For each GPU after that.
    gpu: float


async def ask_worker(
    child: WorkerProcess, deadline: float, question: NvmlRequest | None = None
) -> Report:
    """Returns a report that came within `deadline` seconds in all, as a command needs it."""
    return parse_report(await child.ask(json.dumps(asdict(question or NvmlRequest())), deadline))


class Worker:
    """A worker that has a deadline for each GPU, and is known to have been at one when it fails."""

    def __init__(
        self,
        command: Sequence[str],
        clock: Clock,
        stuck: StuckWorkers,
        on_news: Callable[[EventBatch], None],
        identities: dict[GpuIndex, Identity],
    ) -> None:
        self._child = WorkerProcess(command, clock, on_news=self._take_news, stuck=stuck)
        self._on_news = on_news
        self._identities = identities
        self._deadlines = Deadlines(FIRST_DEADLINE, FIRST_DEADLINE)
        self._progress = Progress()
        self._subject: object = None

    @property
    def gpu_count(self) -> int:
        """How many GPUs NVML listed for the latest question, or zero if it did not get so far."""
        return self._progress.count

    @property
    def current_gpu(self) -> GpuIndex | None:
        index = self._progress.index
        return None if index is None else GpuIndex(index, self._progress.count)

    async def ask(
        self,
        question: NvmlRequest,
        deadlines: Deadlines,
        on_delay: Callable[[float], None] | None = None,
        subject: object = None,
    ) -> Report:
        """A process that gets stuck is counted under `subject`, or else under its current GPU."""
        self._deadlines, self._progress = deadlines, Progress()
        self._subject = self._child.subject = subject
        line = json.dumps(asdict(question))
        return parse_report(await self._child.ask(line, deadlines.start, MAX_DELAY, on_delay))

    async def stop(self) -> None:
        await self._child.stop()

    def _take_news(self, data: Any) -> None:
        news = parse_news(data)
        if isinstance(news, EventBatch):
            self._on_news(news)
            return
        self._progress = news
        gpu = self.current_gpu
        self._child.subject = self._subject or gpu
        if gpu and news.identity:
            self._identities[gpu] = news.identity
        elif news.count:
            self._child.restart_deadline(self._deadlines.gpu, MAX_GPU_CPU_SECONDS)
        else:
            self._child.restart_deadline(self._deadlines.start)
