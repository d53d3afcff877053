"""Gives the GPUs more time to attach after all of them have hung, in case they are only slow.

This runs in the background, so that polls continue and find any GPU that recovers meanwhile. A
single worker attaches every GPU, because it must then read them all within a poll's deadline.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from gpunode.util.tasks import cancel
from gpunode.util.worker_client import WorkerError
from gpunode.vendors.nvidia.nvml.client import FIRST_DEADLINE, Deadlines, NvmlWorker
from gpunode.vendors.nvidia.nvml.report import NvmlReport, NvmlRequest


class SlowAttach:
    """At most one background attempt to attach all GPUs under a long deadline."""

    def __init__(
        self, new_worker: Callable[[], NvmlWorker], deadline: float, on_success: Callable[[], None]
    ) -> None:
        """`deadline` is the time that a poll allows each GPU."""
        self._new_worker = new_worker
        self._deadline = deadline
        self._on_success = on_success
        self._task: asyncio.Task[tuple[NvmlWorker, NvmlReport] | None] | None = None

    def start(self, request: NvmlRequest) -> None:
        """Starts an attempt, unless one is under way or its result has not been taken."""
        if self._task is None:
            # The polling worker reports the events, which must not be counted twice.
            self._task = asyncio.create_task(self._attempt(replace(request, listen=False)))

    def take_result(self) -> tuple[NvmlWorker, NvmlReport] | None:
        """Returns the worker and its report if the attempt succeeded. The caller must stop it."""
        if self._task is None or not self._task.done():
            return None
        task, self._task = self._task, None
        return task.result()

    async def stop(self) -> None:
        task, self._task = self._task, None
        if task:
            await cancel(task)
            if not task.cancelled() and (result := task.result()):
                await result[0].stop()

    async def _attempt(self, request: NvmlRequest) -> tuple[NvmlWorker, NvmlReport] | None:
        worker = self._new_worker()
        try:
            await worker.ask(request, Deadlines(FIRST_DEADLINE, FIRST_DEADLINE))
            # The GPUs must also meet the normal deadline, which applies to every later poll.
            report = await worker.ask(request, Deadlines(self._deadline, self._deadline))
        except WorkerError:
            return None
        self._on_success()
        return worker, report
