"""Keeps an NVML worker alive and turns its reports into inventories."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from typing import Any

from gpunode.base.root import Root
from gpunode.base.tasks import cancel, first_of
from gpunode.hardware import pci
from gpunode.hardware.child import Child, ChildError, ChildHungError
from gpunode.hardware.nvidia import kernel, problems
from gpunode.hardware.nvidia.fabric_manager import FabricManager
from gpunode.hardware.nvidia.inventory import (
    DRIVER_ABSENT,
    KernelView,
    build_inventory,
    preparation_may_help,
    unlisted_gpus,
    without_gpus,
)
from gpunode.hardware.nvidia.library import find_library
from gpunode.hardware.nvidia.report import (
    REPORT,
    REPORT_AND_LISTEN,
    Report,
    parse_news,
    parse_report,
)
from gpunode.hardware.vendor import Services
from gpunode.model import DriverState, Inventory, Signal

# The first call attaches every GPU, which is slow on a big host without persistence mode.
FIRST_DEADLINE = 120
DEADLINE = 15
SLOW_START = 10
RETRY_INTERVAL = 2
MIN_NUDGE_INTERVAL = 1
# Each attempt at a GPU that will not initialise may stall the driver, so they grow rare.
FIRST_SEARCH = 30
MAX_SEARCH_INTERVAL = 3600


async def ask_worker(worker: Child, deadline: float, question: str = REPORT) -> Report:
    return parse_report(await worker.ask(question, deadline))


def view_kernel(root: Root, minors: Sequence[int]) -> KernelView:
    missing = kernel.missing_nodes(root, minors)
    library = find_library(root)
    return KernelView(
        pci_gpus=pci.find_gpus(root, kernel.PCI_VENDOR),
        module_loaded=kernel.is_loaded(root),
        module_version=kernel.module_version(root),
        present_nodes=frozenset(kernel.existing_nodes(root)) - missing,
        missing_nodes=missing,
        library_version=library.version if library else None,
    )


class Source:
    def __init__(self, root: Root, worker_command: Sequence[str], services: Services) -> None:
        self._root = root
        self._services = services
        self._clock = services.clock
        self._worker = Child(worker_command, services.clock, on_news=self._take_news)
        self._scout = Child(worker_command, services.clock)
        self._search: asyncio.Task[None] | None = None
        self._fabric_manager = FabricManager(root)
        self._nudged_at = -float("inf")
        self._minors: list[int] = []
        self._may_need_preparation = False
        # The kernel's side of things when the worker first answered. None until it has.
        self._session_view: KernelView | None = None

    async def observe(self) -> AsyncGenerator[Inventory, None]:
        has_failed = False
        try:
            while True:
                nudges = self._services.nudges.value
                polling = asyncio.create_task(self._poll())
                try:
                    await first_of(asyncio.wait([polling]), self._clock.sleep(SLOW_START))
                    # After a failure, a slow start is more of the same and must not hide it.
                    if not polling.done() and self._session_view is None and not has_failed:
                        slow = problems.starting(FIRST_DEADLINE)
                        yield without_gpus(self._view(), DriverState.STARTING, slow)
                    inventory = await polling
                finally:
                    await cancel(polling)
                has_failed = inventory.driver.state is DriverState.FAILED
                yield inventory
                interval = self._services.poll_interval()
                is_serving = inventory.healthy_count > 0
                pause = self._clock.sleep(interval if is_serving else min(interval, RETRY_INTERVAL))
                await first_of(pause, self._until_nudged(nudges))
        finally:
            await self._end_session()

    async def _until_nudged(self, seen: int) -> None:
        await self._services.nudges.changed_from(seen)
        await self._clock.sleep(max(0, self._nudged_at + MIN_NUDGE_INTERVAL - self._clock.now()))
        self._nudged_at = self._clock.now()

    def _take_news(self, data: Any) -> None:
        news = parse_news(data)
        self._services.report_events(
            [
                Signal(
                    f"xid.{xid.number}", xid.gpu, news.channel, "", None, xid.instance, xid.count
                )
                for xid in news.xids
            ]
        )
        if news.wants_poll:
            self._services.nudge()

    async def _poll(self) -> Inventory:
        preparation_problem = None
        if self._may_need_preparation or not kernel.is_prepared(self._root, self._minors):
            preparation_problem = await self._services.request_preparation()
        inventory = await self._read()
        if preparation_problem:
            return replace(inventory, problems=(*inventory.problems, preparation_problem))
        return inventory

    async def _read(self) -> Inventory:
        deadline = DEADLINE if self._session_view else FIRST_DEADLINE
        try:
            nvml = await ask_worker(self._worker, deadline, REPORT_AND_LISTEN)
        except ChildError as error:
            await self._end_session()
            self._may_need_preparation = False
            hung = isinstance(error, ChildHungError)
            problem = problems.nvml_hung(str(error)) if hung else problems.nvml_failed(str(error))
            return without_gpus(self._view(), DriverState.FAILED, problem)

        self._minors = nvml.minors
        view = self._view()
        self._may_need_preparation = preparation_may_help(view, nvml)
        if self._needs_new_worker(view, nvml):
            await self._end_session()
        elif nvml.gpus:
            self._session_view = self._session_view or view
            if self._search is None and unlisted_gpus(view, nvml):
                self._search = asyncio.create_task(self._search_for_more(len(nvml.gpus)))
        # Only GPUs that do not speak for themselves are judged by Fabric Manager's process.
        is_mute = not all(gpu.telemetry.fabric_state for gpu in nvml.gpus)
        if is_mute and kernel.find_switches(self._root):
            view = replace(view, fabric_manager_runs=self._fabric_manager.runs())
        return build_inventory(view, nvml)

    async def _search_for_more(self, listed: int) -> None:
        """Return once a new process finds more GPUs. The others stay watched meanwhile."""
        interval = FIRST_SEARCH
        while True:
            await self._clock.sleep(interval)
            interval = min(2 * interval, MAX_SEARCH_INTERVAL)
            try:
                with contextlib.suppress(ChildError):
                    if len((await ask_worker(self._scout, FIRST_DEADLINE)).gpus) > listed:
                        return
            finally:
                await self._scout.stop()

    async def _end_session(self) -> None:
        search, self._search, self._session_view = self._search, None, None
        try:
            await self._worker.stop()
        finally:
            if search:
                await cancel(search)

    def _needs_new_worker(self, view: KernelView, nvml: Report) -> bool:
        """A process never loads a newer library, and NVML looks for GPUs only once."""
        if nvml.failure and nvml.failure.code in DRIVER_ABSENT and not view.module_loaded:
            # While plainly waiting for a driver, asking the same process again is far cheaper.
            return self._session_view is not None
        if all(gpu.failure for gpu in nvml.gpus):
            return True
        has_found_more = self._search is not None and self._search.done()
        is_outdated = has_found_more or self._session_view not in (None, view)
        return is_outdated and bool(unlisted_gpus(view, nvml))

    def _view(self) -> KernelView:
        return view_kernel(self._root, self._minors)
