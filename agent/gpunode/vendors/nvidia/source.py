"""Polls NVML and the kernel, and turns what they say into inventories."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import cache, partial

from gpunode.host import pci
from gpunode.model import DriverState, HardwareEvent, Inventory, PciDevice, Problem
from gpunode.util.root import Root
from gpunode.util.tasks import cancel, first_of
from gpunode.util.worker_client import (
    StuckWorkers,
    WorkerError,
    WorkerHungError,
    WorkerStarvedError,
)
from gpunode.vendors import starvation
from gpunode.vendors.interface import SourceContext
from gpunode.vendors.nvidia import kernel, log, problems, vgpu
from gpunode.vendors.nvidia.fabric_manager import FabricManager
from gpunode.vendors.nvidia.fields import chosen_fields
from gpunode.vendors.nvidia.inventory import (
    DRIVER_ABSENT,
    EMPTY,
    KernelView,
    build_inventory,
    preparation_may_help,
    unlisted_gpus,
    without_gpus,
)
from gpunode.vendors.nvidia.library import find_library
from gpunode.vendors.nvidia.mig import deferral, store
from gpunode.vendors.nvidia.nvml.client import FIRST_DEADLINE
from gpunode.vendors.nvidia.nvml.reader import NvmlReader
from gpunode.vendors.nvidia.nvml.report import EventBatch, Report
from gpunode.vendors.nvidia.rules import RULES
from gpunode.vendors.pacing import Pacing

SLOW_START = 10


def view_kernel(root: Root, minors: Sequence[int]) -> KernelView:
    missing = kernel.missing_nodes(root, minors)
    present = frozenset(kernel.existing_nodes(root)) - missing
    granting = {key: kernel.capability_node(n) for key, n in kernel.mig_capabilities(root).items()}
    library = find_library(root)
    return KernelView(
        pci_gpus=pci.find_gpus(root, kernel.PCI_VENDOR),
        module_loaded=kernel.is_loaded(root),
        module_version=kernel.module_version(root),
        module_flavour=kernel.loaded_flavour(root),
        present_nodes=present,
        missing_nodes=missing,
        library_version=library.version if library else None,
        capability_nodes={key: node for key, node in granting.items() if node in present},
    )


def _has_nothing_of_nvidia(root: Root) -> bool:
    """An installed NVML is always asked: it may know GPUs that the kernel does not show."""
    has_driver = kernel.is_loaded(root) or find_library(root)
    return not has_driver and pci.find_gpus(root, kernel.PCI_VENDOR) == ()


def _problem(error: WorkerError) -> Problem:
    if isinstance(error, WorkerStarvedError):
        return starvation.unwatched(str(error))
    is_hung = isinstance(error, WorkerHungError)
    return problems.nvml_hung(str(error)) if is_hung else problems.nvml_failed(str(error))


class NvmlPoller:
    def __init__(
        self, root: Root, worker_command: Sequence[str], context: SourceContext, stuck: StuckWorkers
    ) -> None:
        self._root = root
        self._context = context
        self._clock = context.clock
        self._warning = starvation.StarvationWarning(context.report_problem)
        self._reader = NvmlReader(
            worker_command, context, stuck, self._take_news, self._warning.note_delay
        )
        self._fabric_manager = FabricManager(root)
        # Read once for each slot, since the kernel may have to wake the port to answer.
        self._slot_width = cache(partial(pci.slot_width, root))
        self._minors: list[int] = []
        self._traits: dict[str, str] = {}
        self._may_need_preparation = False
        # The kernel's side of things when the worker first answered. None until it has.
        self._session_view: KernelView | None = None

    async def observe(self) -> AsyncGenerator[Inventory, None]:
        pacing, has_failed = Pacing(self._context), False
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
                self._warning.end_poll()
                has_failed = inventory.driver.state is DriverState.FAILED
                yield inventory
                await pacing.rest(inventory)
        finally:
            self._warning.clear()
            await self._end_session()

    def _take_news(self, news: EventBatch) -> None:
        self._context.report_events(
            [
                HardwareEvent(
                    f"xid.{xid.number}", xid.gpu, news.channel, "", None, xid.instance, xid.count
                )
                for xid in news.xids
            ]
        )
        if news.needs_poll:
            self._context.request_poll()

    async def _poll(self) -> Inventory:
        if _has_nothing_of_nvidia(self._root):
            # Another vendor's host is spared the worker.
            await self._end_session()
            return without_gpus(self._view(), DriverState.NO_HARDWARE, problems.no_hardware(0))
        preparation_problem = None
        if self._may_need_preparation or not kernel.is_prepared(self._root, self._minors):
            preparation_problem = await self._context.request_preparation()
        inventory = await self._read()
        if preparation_problem:
            return replace(inventory, problems=(*inventory.problems, preparation_problem))
        return inventory

    async def _read(self) -> Inventory:
        # Read before NVML is, so that the wait never seems over while the slices are not in sight.
        deferred = deferral.load(self._root)
        try:
            nvml = await self._reader.report(self._session_view is None, self._wanted_meters())
        except WorkerError as error:
            self._session_view = None
            await self._reader.stop_after_failure()
            self._may_need_preparation = False
            return without_gpus(self._view(), DriverState.FAILED, _problem(error))

        self._minors = nvml.minors
        view = self._view()
        self._may_need_preparation = preparation_may_help(view, nvml) or deferral.is_due(
            deferred, nvml
        )
        if self._needs_new_worker(view, nvml):
            await self._end_session()
        elif nvml.gpus:
            self._session_view = self._session_view or view
            await self._reader.retry_missing([gpu.address for gpu in unlisted_gpus(view, nvml)])
        # Only GPUs that do not speak for themselves are judged by Fabric Manager's process.
        is_mute = not all(gpu.telemetry.fabric_state for gpu in nvml.gpus)
        if is_mute and kernel.find_switches(self._root):
            view = replace(view, fabric_manager_runs=self._fabric_manager.runs())
        self._traits = self._traits or vgpu.traits(self._root, (g.address for g in view.host_gpus))
        slot_widths = {gpu.address: self._slot_width(gpu.address) for gpu in view.host_gpus}
        inventory = build_inventory(replace(view, slot_widths=slot_widths), nvml)
        found = (
            *inventory.problems,
            *deferral.problems(deferred, inventory),
            *store.problems(self._root, inventory),
        )
        return replace(inventory, traits=self._traits, problems=found)

    def _wanted_meters(self) -> list[str]:
        config = self._context.metrics()
        return [each.meter for each in chosen_fields(config.dcgm)] if config.enabled else []

    async def _end_session(self) -> None:
        self._session_view = None
        await self._reader.stop()

    def _needs_new_worker(self, view: KernelView, nvml: Report) -> bool:
        """A process never loads a newer library, and NVML looks for GPUs only once."""
        if nvml.failure and nvml.failure.code in DRIVER_ABSENT and not view.module_loaded:
            # While plainly waiting for a driver, asking the same process again is far cheaper.
            return self._session_view is not None
        is_outdated = self._session_view not in (None, view) and unlisted_gpus(view, nvml)
        return not nvml.answering or bool(is_outdated)

    def _view(self) -> KernelView:
        return view_kernel(self._root, self._minors)


class NvidiaSource:
    """The Source interface for NVIDIA's GPUs."""

    empty_inventory = EMPTY
    rules = RULES
    reset_command = "nvidia-smi --gpu-reset --id="
    read_log = staticmethod(log.signals)

    def __init__(self, root: Root, worker_command: Sequence[str]) -> None:
        self._root = root
        self._worker_command = worker_command
        # This outlives each poller, so that a pause or a restart does not lift the limit on them.
        self._stuck_workers = StuckWorkers()

    def pci_gpus(self) -> tuple[PciDevice, ...] | None:
        return kernel.find_gpus(self._root)

    def observe(self, context: SourceContext) -> AsyncGenerator[Inventory, None]:
        return NvmlPoller(self._root, self._worker_command, context, self._stuck_workers).observe()
