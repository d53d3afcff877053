"""Reads the GPUs through NVML workers, and replaces the workers that crash or hang.

One worker normally polls every GPU. If it fails in a way that one GPU could have caused, it is
replaced. If the replacements fail too, each remaining GPU is read by a worker of its own, all in
parallel, so that the time taken does not grow with the number of bad GPUs. The GPUs that made a
worker fail are isolated: later polls skip them until a retry finds that they respond.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from gpunode.util.tasks import cancel, first_of
from gpunode.util.worker_client import (
    MAX_STUCK_WORKERS,
    StuckWorkers,
    WorkerCrashedError,
    WorkerError,
    WorkerHungError,
    WorkerKilledError,
)
from gpunode.vendors.interface import SourceContext
from gpunode.vendors.nvidia.nvml.client import FIRST_DEADLINE, Deadlines, GpuIndex, NvmlWorker
from gpunode.vendors.nvidia.nvml.isolation import Isolation
from gpunode.vendors.nvidia.nvml.report import (
    STALLED,
    EventBatch,
    GpuReport,
    NvmlReport,
    NvmlRequest,
)
from gpunode.vendors.nvidia.nvml.retries import Retries, RetryTarget
from gpunode.vendors.nvidia.nvml.slow_attach import SlowAttach

log = logging.getLogger(__name__)

# The seconds allowed for each GPU, in the polling worker and in a replacement. Any number of hung
# GPUs must be isolated within 30 s. The longest poll interval, DEADLINE and twice SHORT_DEADLINE
# fit into that, with time left to start the workers.
DEADLINE = 10
SHORT_DEADLINE = 3
# The seconds that a replacement has to initialise NVML while GPUs are in service.
RESTART_DEADLINE = 8
# The seconds to wait after every GPU has crashed a worker, so that core dumps or kernel oopses do
# not keep the host busy.
PAUSE_AFTER_ALL_CRASHED = 10


class NvmlReader:
    """Produces a report on all GPUs at each poll, and owns the worker processes that read them."""

    def __init__(
        self,
        command: Sequence[str],
        context: SourceContext,
        stuck: StuckWorkers,
        on_events: Callable[[EventBatch], None],
        on_delay: Callable[[float], None],
    ) -> None:
        self._context = context
        self._clock = context.clock
        self._on_delay = on_delay
        self._isolation = Isolation(stuck)
        self._new_worker = partial(
            NvmlWorker, command, self._clock, stuck, on_events, self._isolation.identities
        )
        self._worker = self._new_worker()
        self._retries = Retries(self._retry, context.request_poll, stuck, self._clock)
        self._slow_attach = SlowAttach(self._new_worker, DEADLINE, context.request_poll)
        self._releases = context.releases.value
        self._meters: Sequence[str] = ()
        self._report = NvmlReport()
        self._all_failed = False
        self._paused_until = self._clock.now()

    async def report(self, is_starting: bool, meters: Sequence[str] = ()) -> NvmlReport:
        """Returns a report on every GPU, or raises WorkerError if no single GPU is the cause.

        `is_starting` allows the long deadline that NVML needs when it first attaches the GPUs.
        """
        self._meters = meters
        start_deadline = FIRST_DEADLINE if is_starting else RESTART_DEADLINE
        if self._all_failed:
            await self._reset_after_total_failure()
        await self._adopt_recovered()
        await self._adopt_attached()
        report = await self._read(start_deadline)
        if not self._isolation.failures:
            await self._slow_attach.stop()
        # This is checked last, so that every poll that ends after `gpunode release` includes the
        # result of retrying the GPUs.
        if await self._check_for_release():
            await self._retries.try_now()
            if await self._adopt_recovered():
                report = await self._read(start_deadline)
        return report

    async def retry_missing(self, unlisted: Collection[str]) -> None:
        """Keeps retrying the GPUs that failed in the last report, and those at these addresses.

        A retry needs a new process, because NVML enumerates GPUs only once in each process and its
        handle of a lost GPU never works again.
        """
        gpus = self._report.gpus
        failed = [GpuIndex(gpu.index, len(gpus)) for gpu in gpus if gpu.failure]
        await self._retries.set_targets([*failed, *unlisted])

    async def stop(self) -> None:
        """Stops every worker. The next report starts a new one."""
        try:
            await self.stop_except_slow_attach()
        finally:
            await self._slow_attach.stop()

    async def stop_except_slow_attach(self) -> None:
        """Stops every worker except the one that attaches slow GPUs, which may take many polls."""
        try:
            await self._worker.stop()
        finally:
            await self._retries.set_targets(())

    async def _reset_after_total_failure(self) -> None:
        """Ends the isolation after every GPU has failed, since the cause was then the driver."""
        isolation = self._isolation
        all_hung = isolation.covers_all_gpus and set(isolation.failures.values()) == {STALLED}
        self._all_failed = False
        if (pause := self._paused_until - self._clock.now()) > 0:
            released = self._context.releases.changed_from(self._releases)
            await first_of(self._clock.sleep(pause), released)
        is_released = await self._check_for_release()
        isolation.reset_to_stuck_gpus(MAX_STUCK_WORKERS if is_released else 1)
        if all_hung and not is_released and not isolation.covers_all_gpus:
            self._slow_attach.start(self._request_skipping(isolation.failures))

    async def _read(self, start_deadline: float) -> NvmlReport:
        """Reads the GPUs with the polling worker, then with replacements, then one by one."""
        isolated_before = set(self._isolation.failures)
        first = Deadlines(max(start_deadline, DEADLINE), DEADLINE)
        replacement = Deadlines(start_deadline, SHORT_DEADLINE)
        for deadlines in (first, replacement, replacement):
            try:
                return await self._read_together(deadlines)
            except WorkerError as error:
                last_error = error
            if deadlines is replacement and not self._worker.gpu_count:
                # The replacement failed before it called any GPU, so the earlier failure may have
                # been the driver's too.
                self._isolation.keep_only(isolated_before)
                raise last_error
            if not self._should_replace_worker(last_error):
                raise last_error
            # A crash shows at once, but there is no time to wait for hangs one after another.
            if deadlines is replacement and isinstance(last_error, WorkerHungError):
                break

        report = await self._read_separately(replacement)
        self._all_failed = self._isolation.covers_all_gpus
        if self._all_failed and isinstance(last_error, WorkerCrashedError | WorkerKilledError):
            self._paused_until = self._clock.now() + PAUSE_AFTER_ALL_CRASHED
        if self._all_failed or set(self._isolation.failures) == isolated_before:
            raise last_error
        # Until the next poll, no worker listens for the events of all GPUs.
        self._context.request_poll()
        return self._accept(report)

    async def _read_together(self, deadlines: Deadlines) -> NvmlReport:
        """Reads all GPUs that are not isolated, in the polling worker."""
        request = self._request_skipping(self._isolation.failures)
        try:
            report = await self._worker.ask(request, deadlines, self._on_delay)
        finally:
            self._isolation.set_gpu_count(self._worker.gpu_count)
        return self._accept(report)

    def _should_replace_worker(self, error: WorkerError) -> bool:
        """Records the polling worker's failure, and returns whether to try a new worker now."""
        gpu = self._worker.current_gpu
        may_retry = self._isolation.record_failure(error, gpu)
        if self._isolation.covers_all_gpus:
            self._all_failed = True
            return False
        if may_retry:
            place = f" at GPU {gpu.position}" if gpu else ""
            log.warning("replacing the NVML worker, which failed%s: %s", place, error)
        return may_retry

    async def _read_separately(self, deadlines: Deadlines) -> NvmlReport:
        """Reads each GPU that is not isolated in its own worker, and isolates those that fail."""
        all_indexes = range(self._isolation.gpu_count)
        indexes = [index for index in all_indexes if index not in self._isolation.failures]
        tasks = [asyncio.create_task(self._read_alone(index, deadlines)) for index in indexes]
        try:
            reports = await asyncio.gather(*tasks)
        finally:
            await cancel(*tasks)
        read = {index: report for index, report in zip(indexes, reports, strict=True) if report}
        gpus = (read[i].gpus[i] if i in read else GpuReport(i) for i in all_indexes)
        return replace(next(iter(read.values()), NvmlReport()), gpus=tuple(gpus))

    async def _read_alone(
        self, index: int, deadlines: Deadlines, was_killed: bool = False
    ) -> NvmlReport | None:
        """Reads one GPU in a new worker. If the worker fails, the GPU is isolated."""
        worker, gpu = self._new_worker(), GpuIndex(index, self._isolation.gpu_count)
        try:
            report = await worker.ask(self._request_for(gpu), deadlines, self._on_delay, gpu)
        except (WorkerHungError, WorkerCrashedError, WorkerKilledError) as error:
            if worker.gpu_count != gpu.total:
                raise
            if isinstance(error, WorkerKilledError) and not was_killed:
                # A single kill may have come from outside, so the GPU gets a second try.
                return await self._read_alone(index, deadlines, was_killed=True)
            self._isolation.add(index, error)
            return None
        finally:
            await worker.stop()
        if len(report.gpus) != gpu.total:
            cause = report.failure.message if report.failure else "its GPU count keeps changing"
            raise WorkerError(cause)
        return report

    def _accept(self, report: NvmlReport) -> NvmlReport:
        """Stores and returns a poll's report, with the isolated GPUs filled in."""
        if report.gpus and self._isolation.covers_all_gpus:
            self._all_failed = True
            raise WorkerHungError("on each GPU, an earlier process is still stuck in the kernel")
        self._report = self._isolation.fill_in(report)
        self._all_failed = not self._report.readable_count
        self._isolation.record_success()
        return self._report

    async def _retry(
        self, target: RetryTarget, interval: float, on_delay: Callable[[float], None]
    ) -> NvmlWorker | None:
        """Tries one GPU in a new worker, and returns the worker if it should take over polling."""
        worker, request = self._new_worker(), self._request_for(target)
        # The deadline grows with the retry interval, in case the GPU is only slow to attach.
        extended = Deadlines(FIRST_DEADLINE, min(max(DEADLINE, interval), FIRST_DEADLINE))
        should_adopt = False
        try:
            if self._reads_new_gpu(await worker.ask(request, extended, on_delay, target)):
                # The GPU must also meet the normal deadline, which applies to every later poll.
                report = await worker.ask(request, Deadlines(DEADLINE, DEADLINE), on_delay, target)
                should_adopt = self._reads_new_gpu(report)
        except WorkerError:
            # If the GPU count has changed, this worker could not skip the isolated GPUs. Only the
            # polling worker can find their new indexes, so this one takes over.
            has_new_count = worker.gpu_count not in (0, request.count)
            should_adopt = has_new_count and bool(self._isolation.failures)
        finally:
            if not should_adopt:
                await worker.stop()
        return worker if should_adopt else None

    async def _adopt_recovered(self) -> bool:
        """Hands polling over to a worker whose retry succeeded. Returns whether there was one."""
        recovered = self._retries.take_recovered()
        retired = []
        for target, worker in recovered.items():
            if isinstance(target, GpuIndex) and target.total == self._isolation.gpu_count:
                self._isolation.failures.pop(target.position, None)
            retired.append(self._worker)
            self._worker = worker
        await asyncio.gather(*(worker.stop() for worker in retired))
        return bool(recovered)

    async def _adopt_attached(self) -> None:
        """Hands polling over to the worker that has attached slow GPUs, if it has finished."""
        if result := self._slow_attach.take_result():
            retired, (self._worker, report) = self._worker, result
            if len(report.gpus) == self._isolation.gpu_count:
                self._isolation.keep_only([gpu.index for gpu in report.gpus if gpu.failure])
            await retired.stop()

    async def _check_for_release(self) -> bool:
        """Returns whether a user has released a GPU since the last call."""
        seen, self._releases = self._releases, self._context.releases.value
        if seen == self._releases:
            return False
        # A release starts more workers. If this one is stuck, it must first be counted against the
        # limit on stuck workers.
        await self._slow_attach.stop()
        return True

    def _request_skipping(self, skip: Collection[int]) -> NvmlRequest:
        return NvmlRequest(True, tuple(skip), self._isolation.gpu_count, self._meters)

    def _request_for(self, target: RetryTarget) -> NvmlRequest:
        """Returns a request that skips every listed GPU except the target."""
        wanted = target.position if isinstance(target, GpuIndex) else None
        return self._request_skipping(
            [index for index in range(self._isolation.gpu_count) if index != wanted]
        )

    def _reads_new_gpu(self, report: NvmlReport) -> bool:
        """Returns whether this report has a readable GPU that the last poll could not read."""
        return bool(_readable_uuids(report) - _readable_uuids(self._report))


def _readable_uuids(report: NvmlReport) -> set[str]:
    return {gpu.identity.uuid for gpu in report.gpus if gpu.identity and not gpu.failure}
