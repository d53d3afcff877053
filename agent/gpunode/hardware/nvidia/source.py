"""Keeps an NVML worker alive and turns its reports into inventories."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from gpunode.base.root import Root
from gpunode.base.tasks import cancel, first_of
from gpunode.hardware import pci
from gpunode.hardware.child import Child, ChildError, ChildHungError
from gpunode.hardware.nvidia import kernel, problems
from gpunode.hardware.nvidia.inventory import (
    DRIVER_ABSENT,
    KernelView,
    build_inventory,
    preparation_may_help,
    unlisted_gpus,
    without_gpus,
)
from gpunode.hardware.nvidia.report import Report, parse_report
from gpunode.hardware.vendor import Services
from gpunode.model import DriverState, Inventory

# The first call attaches every GPU, which is slow on a big host without persistence mode.
FIRST_DEADLINE = 120
DEADLINE = 15
SLOW_START = 10
RETRY_INTERVAL = 2


async def ask_worker(worker: Child, deadline: float) -> Report:
    return parse_report(await worker.ask("report", deadline))


def view_kernel(root: Root, minors: Sequence[int]) -> KernelView:
    missing = kernel.missing_nodes(root, minors)
    return KernelView(
        pci_gpus=pci.find_gpus(root, kernel.PCI_VENDOR),
        module_loaded=kernel.is_loaded(root),
        module_version=kernel.module_version(root),
        present_nodes=frozenset(kernel.existing_nodes(root)) - missing,
        missing_nodes=missing,
    )


class Source:
    def __init__(self, root: Root, worker_command: Sequence[str], services: Services) -> None:
        self._root = root
        self._services = services
        self._clock = services.clock
        self._worker = Child(worker_command, services.clock)
        self._minors: list[int] = []
        self._may_need_preparation = False
        # The kernel's side of things when the worker first answered. None until it has.
        self._session_view: KernelView | None = None

    async def observe(self) -> AsyncGenerator[Inventory, None]:
        has_failed = False
        try:
            while True:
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
                await self._clock.sleep(interval if is_serving else min(interval, RETRY_INTERVAL))
        finally:
            await self._worker.stop()

    async def _poll(self) -> Inventory:
        preparation_problem = None
        if self._may_need_preparation or not kernel.is_prepared(self._root, self._minors):
            preparation_problem = await self._services.request_preparation()
        inventory = await self._read()
        if preparation_problem:
            return replace(inventory, problems=(*inventory.problems, preparation_problem))
        return inventory

    async def _read(self) -> Inventory:
        try:
            nvml = await ask_worker(
                self._worker, DEADLINE if self._session_view else FIRST_DEADLINE
            )
        except ChildError as error:
            self._session_view = None
            self._may_need_preparation = False
            hung = isinstance(error, ChildHungError)
            problem = problems.nvml_hung(str(error)) if hung else problems.nvml_failed(str(error))
            return without_gpus(self._view(), DriverState.FAILED, problem)

        self._minors = nvml.minors
        view = self._view()
        self._may_need_preparation = preparation_may_help(view, nvml)
        if self._needs_new_worker(view, nvml):
            self._session_view = None
            await self._worker.stop()
        elif nvml.gpus:
            self._session_view = self._session_view or view
        return build_inventory(view, nvml)

    def _needs_new_worker(self, view: KernelView, nvml: Report) -> bool:
        """A process never loads a newer library, and NVML looks for GPUs only once."""
        if nvml.failure and nvml.failure.code in DRIVER_ABSENT and not view.module_loaded:
            # While plainly waiting for a driver, asking the same process again is far cheaper.
            return self._session_view is not None
        if all(gpu.failure for gpu in nvml.gpus):
            return True
        is_outdated = self._session_view not in (None, view)
        return is_outdated and bool(unlisted_gpus(view, nvml))

    def _view(self) -> KernelView:
        return view_kernel(self._root, self._minors)
