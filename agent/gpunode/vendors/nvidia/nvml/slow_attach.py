"""Gives GPUs that have all stalled time to attach, in case they are only slow.

That runs in the background, so that the polls go on and find any GPU that recovers meanwhile.
One worker attaches every GPU, because it must then read them all within a poll's deadline.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from gpunode.util.tasks import cancel
from gpunode.util.worker_client import WorkerError
from gpunode.vendors.nvidia.nvml.client import FIRST_DEADLINE, Deadlines, Worker
from gpunode.vendors.nvidia.nvml.report import NvmlRequest, Report


class SlowAttach:
    def __init__(
        self, new_worker: Callable[[], Worker], deadline: float, on_success: Callable[[], None]
    ) -> None:
        """`deadline` is the time that a poll allows each GPU."""
        self._new_worker = new_worker
        self._deadline = deadline
        self._on_success = on_success
        self._task: asyncio.Task[tuple[Worker, Report] | None] | None = None

    def start(self, question: NvmlRequest) -> None:
        """Starts an attempt, unless one is under way or its result has not been taken."""
        if self._task is None:
            # The worker that polls reports the events, which must not be counted twice.
            self._task = asyncio.create_task(self._attempt(replace(question, listen=False)))

    def take_result(self) -> tuple[Worker, Report] | None:
        """Returns a worker that has succeeded, which is now the caller's, and its report."""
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

    async def _attempt(self, question: NvmlRequest) -> tuple[Worker, Report] | None:
        worker = self._new_worker()
        try:
            await worker.ask(question, Deadlines(FIRST_DEADLINE, FIRST_DEADLINE))
            # It must also meet the deadline that it will have from now on.
            report = await worker.ask(question, Deadlines(self._deadline, self._deadline))
        except WorkerError:
            return None
        self._on_success()
        return worker, report
