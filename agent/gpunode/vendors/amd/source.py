"""Polls sysfs through the worker, and turns what it says into inventories."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import partial

from gpunode.model import DriverState, Inventory, PciDevice
from gpunode.util.deadline import MAX_DELAY
from gpunode.util.root import Root
from gpunode.util.worker_client import (
    StuckWorkers,
    WorkerError,
    WorkerHungError,
    WorkerKilledError,
    WorkerProcess,
    WorkerStarvedError,
    WorkerStoppedError,
)
from gpunode.vendors import starvation
from gpunode.vendors.amd import kernel, log, problems
from gpunode.vendors.amd.inventory import EMPTY, build_inventory, without_gpus
from gpunode.vendors.amd.report import RETRY, SysfsReport, parse_report
from gpunode.vendors.amd.rules import RULES
from gpunode.vendors.interface import SourceContext
from gpunode.vendors.pacing import Pacing

# Even with the longest poll interval, this keeps within the 30 s in which a hang must be reported.
DEADLINE = 16
# The first poll also starts the worker, perhaps on a host that is busy booting.
FIRST_DEADLINE = 60


class SysfsPoller:
    """Polls the GPUs through one worker, for as long as `observe` is iterated."""

    def __init__(
        self, root: Root, worker_command: Sequence[str], context: SourceContext, stuck: StuckWorkers
    ) -> None:
        self._root = root
        self._context = context
        self._worker = WorkerProcess(worker_command, context.clock, stuck=stuck)
        self._deadline = FIRST_DEADLINE
        self._warning = starvation.StarvationWarning(context.report_problem)
        self._releases = context.releases.value
        # This has every GPU ever seen, so that no GPU changes its index when another is lost.
        self._addresses: set[str] = set()

    async def observe(self) -> AsyncGenerator[Inventory, None]:
        pacing = Pacing(self._context)
        try:
            while True:
                inventory = await self._poll()
                self._warning.end_poll()
                yield inventory
                await pacing.wait(inventory)
        finally:
            self._warning.clear()
            await self._worker.stop()

    async def _poll(self) -> Inventory:
        devices = kernel.find_gpus(self._root) or ()
        host_gpus = [device for device in devices if not device.is_passed_through]
        if not host_gpus:
            await self._worker.stop()
            return without_gpus(devices, DriverState.NO_HARDWARE, problems.no_hardware())
        if not kernel.is_loaded(self._root):
            problem = await self._context.request_preparation()
            waiting = without_gpus(devices, DriverState.WAITING, problems.module_missing(host_gpus))
            if not kernel.is_loaded(self._root):
                return replace(waiting, problems=(*waiting.problems, *filter(None, [problem])))
            devices = kernel.find_gpus(self._root) or ()
        return await self._read(devices)

    async def _read(self, devices: Sequence[PciDevice]) -> Inventory:
        bound = [device.address for device in devices if device.driver == kernel.MODULE]
        try:
            report = await self._report(bound)
        except WorkerStarvedError as error:
            return without_gpus(devices, DriverState.FAILED, starvation.unwatched(str(error)))
        except WorkerError as error:
            problem = problems.reader_failed(str(error), isinstance(error, WorkerHungError))
            return without_gpus(devices, DriverState.FAILED, problem)
        self._deadline = DEADLINE
        self._addresses |= {device.address for device in devices if not device.is_passed_through}
        indexes = {address: index for index, address in enumerate(sorted(self._addresses))}
        return build_inventory(devices, report, kernel.existing_nodes(self._root), indexes)

    async def _report(self, addresses: Sequence[str]) -> SysfsReport:
        earlier_releases, self._releases = self._releases, self._context.releases.value
        request = " ".join(addresses if earlier_releases == self._releases else [RETRY, *addresses])
        ask = partial(
            self._worker.ask, request, self._deadline, MAX_DELAY, self._warning.note_delay
        )
        try:
            return parse_report(await ask())
        except (WorkerStoppedError, WorkerKilledError):
            # A single signal from outside says nothing about the driver, so a new worker is asked.
            return parse_report(await ask())


class AmdSource:
    """The Source interface for AMD's GPUs."""

    empty_inventory = EMPTY
    rules = RULES
    reset_command = "amd-smi reset --gpureset --gpu "
    read_log = staticmethod(log.parse_events)

    def __init__(self, root: Root, worker_command: Sequence[str]) -> None:
        self._root = root
        self._worker_command = worker_command
        # This outlives each poller, so that a pause or restart does not reset the limit on stuck
        # workers.
        self._stuck_workers = StuckWorkers()

    def pci_gpus(self) -> tuple[PciDevice, ...] | None:
        return kernel.find_gpus(self._root)

    def observe(self, context: SourceContext) -> AsyncGenerator[Inventory, None]:
        return SysfsPoller(self._root, self._worker_command, context, self._stuck_workers).observe()
