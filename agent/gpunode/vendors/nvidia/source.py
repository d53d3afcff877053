"""The source for NVIDIA's GPUs: it polls NVML and the kernel, and yields inventories."""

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
from gpunode.vendors.nvidia.nvml.report import EventBatch, NvmlReport
from gpunode.vendors.nvidia.rules import RULES
from gpunode.vendors.pacing import Pacing

# After this many seconds without a first report, the status says that NVML is still starting.
SLOW_START = 10


def read_kernel_view(root: Root, minors: Sequence[int]) -> KernelView:
    """Returns what /sys, /proc and /dev show. `minors` are the minor numbers of the known GPUs."""
    missing = kernel.missing_nodes(root, minors)
    present = frozenset(kernel.existing_nodes(root)) - missing
    capabilities = {
        key: kernel.capability_node(minor) for key, minor in kernel.mig_capabilities(root).items()
    }
    library = find_library(root)
    return KernelView(
        pci_gpus=pci.find_gpus(root, kernel.PCI_VENDOR),
        module_loaded=kernel.is_loaded(root),
        module_version=kernel.module_version(root),
        module_flavour=kernel.loaded_flavour(root),
        present_nodes=present,
        missing_nodes=missing,
        library_version=library.version if library else None,
        capability_nodes={key: node for key, node in capabilities.items() if node in present},
    )


def _has_no_gpu_or_driver(root: Root) -> bool:
    """Returns whether the host has neither an NVIDIA GPU nor any part of the driver.

    An installed NVML is always polled, because it may know of GPUs that the kernel does not show.
    """
    has_driver = kernel.is_loaded(root) or find_library(root)
    return not has_driver and pci.find_gpus(root, kernel.PCI_VENDOR) == ()


def _worker_problem(error: WorkerError) -> Problem:
    if isinstance(error, WorkerStarvedError):
        return starvation.unwatched(str(error))
    is_hung = isinstance(error, WorkerHungError)
    return problems.nvml_hung(str(error)) if is_hung else problems.nvml_failed(str(error))


class NvmlPoller:
    """One run of the poll loop. The agent starts a new one after a pause or a crash."""

    def __init__(
        self, root: Root, worker_command: Sequence[str], context: SourceContext, stuck: StuckWorkers
    ) -> None:
        self._root = root
        self._context = context
        self._clock = context.clock
        self._warning = starvation.StarvationWarning(context.report_problem)
        self._reader = NvmlReader(
            worker_command, context, stuck, self._report_events, self._warning.note_delay
        )
        self._fabric_manager = FabricManager(root)
        # Each slot is read only once, since the kernel may have to wake the port to answer.
        self._slot_width = cache(partial(pci.slot_width, root))
        self._minors: list[int] = []
        self._traits: dict[str, str] = {}
        self._may_need_preparation = False
        # The kernel's state when the worker first reported GPUs, or None until it has.
        self._view_at_worker_start: KernelView | None = None

    async def observe(self) -> AsyncGenerator[Inventory, None]:
        """Yields an inventory after each poll, and stops the workers when it is closed."""
        pacing, has_failed = Pacing(self._context), False
        try:
            while True:
                polling = asyncio.create_task(self._poll())
                try:
                    await first_of(asyncio.wait([polling]), self._clock.sleep(SLOW_START))
                    # After a failure, a slow start is probably the same failure, and reporting it
                    # as a mere start would hide that.
                    if not polling.done() and self._view_at_worker_start is None and not has_failed:
                        slow = problems.starting(FIRST_DEADLINE)
                        yield without_gpus(self._view(), DriverState.STARTING, slow)
                    inventory = await polling
                finally:
                    await cancel(polling)
                self._warning.end_poll()
                has_failed = inventory.driver.state is DriverState.FAILED
                yield inventory
                await pacing.wait(inventory)
        finally:
            self._warning.clear()
            await self._stop_workers()

    def _report_events(self, batch: EventBatch) -> None:
        self._context.report_events(
            [
                HardwareEvent(
                    f"xid.{xid.number}", xid.gpu, batch.channel, "", None, xid.instance, xid.count
                )
                for xid in batch.xids
            ]
        )
        if batch.needs_poll:
            self._context.request_poll()

    async def _poll(self) -> Inventory:
        """Has modules loaded and device nodes created if that is needed, then reads the GPUs."""
        if _has_no_gpu_or_driver(self._root):
            # A host with another vendor's GPUs needs no worker.
            await self._stop_workers()
            return without_gpus(self._view(), DriverState.NO_HARDWARE, problems.no_hardware(0))
        preparation_problem = None
        if self._may_need_preparation or not kernel.is_prepared(self._root, self._minors):
            preparation_problem = await self._context.request_preparation()
        inventory = await self._read()
        if preparation_problem:
            return replace(inventory, problems=(*inventory.problems, preparation_problem))
        return inventory

    async def _read(self) -> Inventory:
        # The deferred MIG changes are read before NVML is. Otherwise a change could appear finished
        # while the report still lacks its MIG devices.
        deferred = deferral.load(self._root)
        try:
            is_starting = self._view_at_worker_start is None
            nvml = await self._reader.report(is_starting, self._wanted_meters())
        except WorkerError as error:
            self._view_at_worker_start = None
            await self._reader.stop_except_slow_attach()
            self._may_need_preparation = False
            return without_gpus(self._view(), DriverState.FAILED, _worker_problem(error))

        self._minors = nvml.minors
        view = self._view()
        is_mig_due = deferral.is_due(deferred, nvml)
        self._may_need_preparation = preparation_may_help(view, nvml) or is_mig_due
        if self._needs_new_worker(view, nvml):
            await self._stop_workers()
        elif nvml.gpus:
            self._view_at_worker_start = self._view_at_worker_start or view
            await self._reader.retry_missing([gpu.address for gpu in unlisted_gpus(view, nvml)])
        # Fabric Manager's process is checked only if some GPU does not report its own fabric state.
        lacks_fabric_state = not all(gpu.telemetry.fabric_state for gpu in nvml.gpus)
        if lacks_fabric_state and kernel.find_switches(self._root):
            view = replace(view, fabric_manager_runs=self._fabric_manager.is_running())
        addresses = [gpu.address for gpu in view.host_gpus]
        self._traits = self._traits or vgpu.traits(self._root, addresses)
        slot_widths = {address: self._slot_width(address) for address in addresses}
        inventory = build_inventory(replace(view, slot_widths=slot_widths), nvml)
        found = (
            *inventory.problems,
            *deferral.problems(deferred, inventory),
            *store.problems(self._root, inventory),
        )
        return replace(inventory, traits=self._traits, problems=found)

    def _wanted_meters(self) -> list[str]:
        config = self._context.metrics()
        return [field.meter for field in chosen_fields(config.dcgm)] if config.enabled else []

    async def _stop_workers(self) -> None:
        self._view_at_worker_start = None
        await self._reader.stop()

    def _needs_new_worker(self, view: KernelView, nvml: NvmlReport) -> bool:
        """Returns whether only a new worker process could see the current driver and GPUs.

        A process never loads a newer library, and NVML enumerates GPUs only once in each process.
        """
        if nvml.failure and nvml.failure.code in DRIVER_ABSENT and not view.module_loaded:
            # While no driver is loaded, asking the same process again is much cheaper.
            return self._view_at_worker_start is not None
        is_outdated = self._view_at_worker_start not in (None, view) and unlisted_gpus(view, nvml)
        return not nvml.readable_count or bool(is_outdated)

    def _view(self) -> KernelView:
        return read_kernel_view(self._root, self._minors)


class NvidiaSource:
    """The Source interface for NVIDIA's GPUs."""

    empty_inventory = EMPTY
    rules = RULES
    reset_command = "nvidia-smi --gpu-reset --id="
    read_log = staticmethod(log.parse_events)

    def __init__(self, root: Root, worker_command: Sequence[str]) -> None:
        self._root = root
        self._worker_command = worker_command
        # This outlives each poller, so that a pause or a restart of the poller does not reset the
        # limit on stuck workers.
        self._stuck_workers = StuckWorkers()

    def pci_gpus(self) -> tuple[PciDevice, ...] | None:
        return kernel.find_gpus(self._root)

    def observe(self, context: SourceContext) -> AsyncGenerator[Inventory, None]:
        return NvmlPoller(self._root, self._worker_command, context, self._stuck_workers).observe()
