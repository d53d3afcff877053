"""Reads the GPUs through NVML workers, and isolates those that crash or stall a worker.

One worker normally reads every GPU. If it fails in a way that one GPU could have caused, it is
replaced. If the replacements fail too, each remaining GPU is read by a worker of its own, all at
once, so that the time taken does not grow with the number of bad GPUs. Later polls leave the
isolated GPUs out until a retry finds that they answer.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from gpunode.util.tasks import cancel, first_of
from gpunode.util.worker_client import (
    MAX_STUCK_CHILDREN,
    StuckWorkers,
    WorkerCrashedError,
    WorkerError,
    WorkerHungError,
    WorkerKilledError,
    WorkerStoppedError,
)
from gpunode.vendors.interface import SourceContext
from gpunode.vendors.nvidia.nvml.client import FIRST_DEADLINE, Deadlines, GpuIndex, Worker
from gpunode.vendors.nvidia.nvml.report import (
    STALLED,
    UNKNOWN,
    EventBatch,
    Failure,
    GpuReport,
    Identity,
    NvmlRequest,
    Report,
)
from gpunode.vendors.nvidia.nvml.retries import Retries, Target
from gpunode.vendors.nvidia.nvml.slow_attach import SlowAttach

log = logging.getLogger(__name__)

# The longest poll interval, DEADLINE and twice SHORT_DEADLINE leave time to start the workers
# within the 30 s in which any number of stalled GPUs must be isolated.
DEADLINE = 10
SHORT_DEADLINE = 3
# For a replacement to initialise NVML while GPUs are in service.
RESTART_DEADLINE = 8
# After every GPU has ended its own worker, so that core dumps or oopses do not keep the host busy.
PAUSE_AFTER_ALL_CRASHED = 10


class NvmlReader:
    def __init__(
        self,
        command: Sequence[str],
        context: SourceContext,
        stuck: StuckWorkers,
        on_news: Callable[[EventBatch], None],
        on_delay: Callable[[float], None],
    ) -> None:
        self._context = context
        self._clock = context.clock
        self._stuck = stuck
        self._on_delay = on_delay
        # A worker that leaves a GPU out cannot say which one it is.
        self._identities: dict[GpuIndex, Identity] = {}
        self._new_worker = partial(Worker, command, self._clock, stuck, on_news, self._identities)
        self._worker = self._new_worker()
        self._retries = Retries(self._retry, context.request_poll, stuck, self._clock)
        self._slow_attach = SlowAttach(self._new_worker, DEADLINE, context.request_poll)
        self._releases = context.releases.value
        self._meters: Sequence[str] = ()
        # The isolated GPUs by index, in NVML's list of `_count`.
        self._isolated: dict[int, Failure] = {}
        self._count = 0
        self._report = Report()
        self._last_crash: GpuIndex | None = None
        self._last_kill: GpuIndex | None = None
        self._all_failed = False
        self._paused_until = self._clock.now()
        self._isolate_only_the_stuck(1)

    async def report(self, is_starting: bool, meters: Sequence[str] = ()) -> Report:
        """Returns a report on every GPU, or raises ChildError if no single GPU can be blamed."""
        self._meters = meters
        start_deadline = FIRST_DEADLINE if is_starting else RESTART_DEADLINE
        if self._all_failed:
            await self._start_afresh()
        await self._adopt_recovered()
        await self._adopt_attached()
        report = await self._read(start_deadline)
        if not self._isolated:
            await self._slow_attach.stop()
        # Checked last, so that no poll that ends after a release is without its outcome.
        if await self._take_release():
            await self._retries.try_now()
            if await self._adopt_recovered():
                report = await self._read(start_deadline)
        return report

    async def retry_missing(self, unlisted: Collection[str]) -> None:
        """Keeps trying the GPUs that failed in the last report, and those at these PCI addresses.

        That takes a new process: NVML looks for GPUs once, and its handle of a lost one stays dead.
        """
        gpus = self._report.gpus
        failed = [GpuIndex(gpu.index, len(gpus)) for gpu in gpus if gpu.failure]
        await self._retries.follow([*failed, *unlisted])

    async def stop(self) -> None:
        """Ends every process. The next report starts one again."""
        try:
            await self.stop_after_failure()
        finally:
            await self._slow_attach.stop()

    async def stop_after_failure(self) -> None:
        """Ends every process but the one that waits for slow GPUs, which may take many polls."""
        try:
            await self._worker.stop()
        finally:
            await self._retries.follow(())

    async def _start_afresh(self) -> None:
        """Ends the isolation after every GPU has failed, since that was the driver's doing."""
        has_stalled = self._all_are_isolated and set(self._isolated.values()) == {STALLED}
        self._all_failed = False
        if (pause := self._paused_until - self._clock.now()) > 0:
            released = self._context.releases.changed_from(self._releases)
            await first_of(self._clock.sleep(pause), released)
        is_released = await self._take_release()
        self._isolate_only_the_stuck(MAX_STUCK_CHILDREN if is_released else 1)
        if has_stalled and not is_released and not self._all_are_isolated:
            self._slow_attach.start(self._question(self._isolated))

    async def _read(self, start_deadline: float) -> Report:
        isolated_before = set(self._isolated)
        first = Deadlines(max(start_deadline, DEADLINE), DEADLINE)
        replacement = Deadlines(start_deadline, SHORT_DEADLINE)
        for deadlines in (first, replacement, replacement):
            try:
                return await self._read_together(deadlines)
            except WorkerError as error:
                last_error = error
            if deadlines is replacement and not self._worker.gpu_count:
                # No GPU was touched, so the earlier failure may have been the driver's too.
                self._isolated = {i: f for i, f in self._isolated.items() if i in isolated_before}
                raise last_error
            if not self._blame(last_error):
                raise last_error
            # A crash is quick, but there is no time to wait for stalls one by one.
            if deadlines is replacement and isinstance(last_error, WorkerHungError):
                break

        report = await self._read_separately(replacement)
        self._all_failed = self._all_are_isolated
        if self._all_failed and isinstance(last_error, WorkerCrashedError | WorkerKilledError):
            self._paused_until = self._clock.now() + PAUSE_AFTER_ALL_CRASHED
        if self._all_failed or set(self._isolated) == isolated_before:
            raise last_error
        # No worker listens to all of the GPUs' events until the next poll.
        self._context.request_poll()
        return self._complete(report)

    async def _read_together(self, deadlines: Deadlines) -> Report:
        question = self._question(self._isolated)
        try:
            report = await self._worker.ask(question, deadlines, self._on_delay)
        finally:
            self._note_count(self._worker.gpu_count)
        return self._complete(report)

    def _blame(self, error: WorkerError) -> bool:
        """Isolates the GPU that the failure points to, and returns whether to try again now."""
        gpu = self._worker.current_gpu
        if isinstance(error, WorkerHungError):
            is_proven = may_retry = gpu is not None
        elif isinstance(error, WorkerCrashedError):
            # Another thread may have crashed while this GPU was read, so once proves nothing.
            is_proven, may_retry = gpu is not None and gpu == self._last_crash, True
            self._last_crash = gpu
        elif isinstance(error, WorkerKilledError):
            # A kill comes from outside, unless it strikes twice running at the same GPU. That is
            # how the kernel ends a process in which the driver has caused an oops.
            is_proven, may_retry = gpu is not None and gpu == self._last_kill, True
            self._last_kill = gpu
        else:
            is_proven, may_retry = False, isinstance(error, WorkerStoppedError)
        if gpu and is_proven:
            self._isolated[gpu.position] = _failure(error)
        if self._all_are_isolated:
            self._all_failed = True
            return False
        if may_retry:
            place = f" at GPU {gpu.position}" if gpu else ""
            log.warning("replacing the NVML worker, which failed%s: %s", place, error)
        return may_retry

    async def _read_separately(self, deadlines: Deadlines) -> Report:
        """Reads each GPU that is not isolated yet in its own process, isolating those that fail."""
        indexes = [index for index in range(self._count) if index not in self._isolated]
        tasks = [asyncio.create_task(self._read_alone(index, deadlines)) for index in indexes]
        try:
            reports = await asyncio.gather(*tasks)
        finally:
            await cancel(*tasks)
        read = {i: report for i, report in zip(indexes, reports, strict=True) if report}
        gpus = (read[i].gpus[i] if i in read else GpuReport(i) for i in range(self._count))
        return replace(next(iter(read.values()), Report()), gpus=tuple(gpus))

    async def _read_alone(
        self, index: int, deadlines: Deadlines, was_killed: bool = False
    ) -> Report | None:
        worker, gpu = self._new_worker(), GpuIndex(index, self._count)
        try:
            report = await worker.ask(self._question_about(gpu), deadlines, self._on_delay, gpu)
        except (WorkerHungError, WorkerCrashedError, WorkerKilledError) as error:
            if worker.gpu_count != gpu.total:
                raise
            if isinstance(error, WorkerKilledError) and not was_killed:
                # One kill may have come from outside.
                return await self._read_alone(index, deadlines, was_killed=True)
            self._isolated[index] = _failure(error)
            return None
        finally:
            await worker.stop()
        if len(report.gpus) != gpu.total:
            raise WorkerError(
                report.failure.message if report.failure else "its GPUs keep changing"
            )
        return report

    def _complete(self, report: Report) -> Report:
        """Returns the report with the name and the failure of each isolated GPU filled in."""
        if report.gpus and self._all_are_isolated:
            self._all_failed = True
            raise WorkerHungError("on each GPU, an earlier process is still stuck in the kernel")
        named = {gpu.identity.uuid for gpu in report.gpus if gpu.identity}
        gpus = []
        for gpu in report.gpus:
            known = self._identities.get(GpuIndex(gpu.index, len(report.gpus)))
            identity = gpu.identity or (known if known and known.uuid not in named else None)
            failure = self._isolated.get(gpu.index, gpu.failure)
            gpus.append(replace(gpu, identity=identity, failure=failure))
        self._report = replace(report, gpus=tuple(gpus))
        self._all_failed = not self._report.answering
        self._last_kill = None
        return self._report

    async def _retry(
        self, target: Target, interval: float, on_delay: Callable[[float], None]
    ) -> Worker | None:
        """Returns a new worker if it reads a GPU that the present worker does not."""
        worker, question = self._new_worker(), self._question_about(target)
        # A GPU that is only slow to attach gets longer each time.
        patient = Deadlines(FIRST_DEADLINE, min(max(DEADLINE, interval), FIRST_DEADLINE))
        is_better = False
        try:
            if _answering(await worker.ask(question, patient, on_delay, target)) - self._served:
                # It must also meet the deadline that it will have from now on.
                report = await worker.ask(question, Deadlines(DEADLINE, DEADLINE), on_delay, target)
                is_better = bool(_answering(report) - self._served)
        except WorkerError:
            # In a list of another length it could not leave out the isolated GPUs. Only the
            # worker that polls can find their new indexes, so this one takes its place.
            is_better = bool(self._isolated) and worker.gpu_count not in (0, question.count)
        finally:
            if not is_better:
                await worker.stop()
        return worker if is_better else None

    async def _adopt_recovered(self) -> bool:
        """Lets a worker whose retry succeeded take over the polling. Returns whether one did."""
        recovered = self._retries.take_recovered()
        retired = []
        for target, worker in recovered.items():
            if isinstance(target, GpuIndex) and target.total == self._count:
                self._isolated.pop(target.position, None)
            retired.append(self._worker)
            self._worker = worker
        await asyncio.gather(*(worker.stop() for worker in retired))
        return bool(recovered)

    async def _adopt_attached(self) -> None:
        """Lets a worker that has attached slow GPUs take over the polling."""
        if result := self._slow_attach.take_result():
            retired, (self._worker, report) = self._worker, result
            if len(report.gpus) == self._count:
                self._isolated = {i: f for i, f in self._isolated.items() if report.gpus[i].failure}
            await retired.stop()

    async def _take_release(self) -> bool:
        """Returns whether an operator has released a GPU since the last call."""
        seen, self._releases = self._releases, self._context.releases.value
        if seen == self._releases:
            return False
        # If it is stuck, it must count against the cap before a release starts more processes.
        await self._slow_attach.stop()
        return True

    def _isolate_only_the_stuck(self, processes: int) -> None:
        """Leaves out just those GPUs on which so many killed workers have not ended."""
        self._isolated = {}
        for gpu in self._stuck.subjects:
            if isinstance(gpu, GpuIndex) and len(self._stuck.pids(gpu)) >= processes:
                self._note_count(gpu.total)
                self._isolated[gpu.position] = STALLED

    def _note_count(self, count: int) -> None:
        if count not in (0, self._count):
            self._count, self._isolated = count, {}

    def _question(self, leave_out: Collection[int]) -> NvmlRequest:
        return NvmlRequest(True, tuple(leave_out), self._count, self._meters)

    def _question_about(self, target: Target) -> NvmlRequest:
        wanted = target.position if isinstance(target, GpuIndex) else None
        return self._question([index for index in range(self._count) if index != wanted])

    @property
    def _all_are_isolated(self) -> bool:
        return 0 < self._count == len(self._isolated)

    @property
    def _served(self) -> set[str]:
        return _answering(self._report)


def _answering(report: Report) -> set[str]:
    return {gpu.identity.uuid for gpu in report.gpus if gpu.identity and not gpu.failure}


def _failure(error: WorkerError) -> Failure:
    if isinstance(error, WorkerHungError):
        return STALLED
    return Failure(UNKNOWN, f"NVML crashes on it, and {error}")
