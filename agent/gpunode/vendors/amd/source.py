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
from gpunode.vendors.amd.report import RETRY, Report, parse_report
from gpunode.vendors.amd.rules import RULES
from gpunode.vendors.interface import SourceContext
from gpunode.vendors.pacing import Pacing

# With the longest poll interval, under the 30 s in which a hang must show.
DEADLINE = 16
# The worker has to start, perhaps on a host that is busy booting.
FIRST_DEADLINE = 60


class SysfsPoller:
    def __init__(
        self, root: Root, worker_command: Sequence[str], context: SourceContext, stuck: StuckWorkers
    ) -> None:
        self._root = root
        self._context = context
        self._worker = WorkerProcess(worker_command, context.clock, stuck=stuck)
        self._deadline = FIRST_DEADLINE
        self._warning = starvation.StarvationWarning(context.report_problem)
        self._releases = context.releases.value
        # Every GPU that was ever seen, so that none changes its index when another is lost.
        self._addresses: set[str] = set()

    async def observe(self) -> AsyncGenerator[Inventory, None]:
        pacing = Pacing(self._context)
        try:
            while True:
                inventory = await self._poll()
                self._warning.end_poll()
                yield inventory
                await pacing.rest(inventory)
        finally:
            self._warning.clear()
            await self._worker.stop()

    async def _poll(self) -> Inventory:
        devices = kernel.find_gpus(self._root) or ()
        own = [each for each in devices if not each.is_passed_through]
        if not own:
            await self._worker.stop()
            return without_gpus(devices, DriverState.NO_HARDWARE, problems.no_hardware())
        if not kernel.is_loaded(self._root):
            problem = await self._context.request_preparation()
            waiting = without_gpus(devices, DriverState.WAITING, problems.module_missing(own))
            if not kernel.is_loaded(self._root):
                return replace(waiting, problems=(*waiting.problems, *filter(None, [problem])))
            devices = kernel.find_gpus(self._root) or ()
        return await self._read(devices)

    async def _read(self, devices: Sequence[PciDevice]) -> Inventory:
        bound = [each.address for each in devices if each.driver == kernel.MODULE]
        try:
            report = await self._report(bound)
        except WorkerStarvedError as error:
            return without_gpus(devices, DriverState.FAILED, starvation.unwatched(str(error)))
        except WorkerError as error:
            problem = problems.reader_failed(str(error), isinstance(error, WorkerHungError))
            return without_gpus(devices, DriverState.FAILED, problem)
        self._deadline = DEADLINE
        self._addresses |= {each.address for each in devices if not each.is_passed_through}
        indexes = {address: index for index, address in enumerate(sorted(self._addresses))}
        return build_inventory(devices, report, kernel.existing_nodes(self._root), indexes)

    async def _report(self, addresses: Sequence[str]) -> Report:
        seen, self._releases = self._releases, self._context.releases.value
        question = " ".join(addresses if seen == self._releases else [RETRY, *addresses])
        ask = partial(
            self._worker.ask, question, self._deadline, MAX_DELAY, self._warning.note_delay
        )
        try:
            return parse_report(await ask())
        except (WorkerStoppedError, WorkerKilledError):
            # One signal from outside says nothing of the driver, so a new worker is asked.
            return parse_report(await ask())


class AmdSource:
    """The Source interface for AMD's GPUs."""

    empty_inventory = EMPTY
    rules = RULES
    reset_command = "amd-smi reset --gpureset --gpu "
    read_log = staticmethod(log.signals)

    def __init__(self, root: Root, worker_command: Sequence[str]) -> None:
        self._root = root
        self._worker_command = worker_command
        # This outlives each poller, so that a pause or a restart does not lift the limit on them.
        self._stuck_workers = StuckWorkers()

    def pci_gpus(self) -> tuple[PciDevice, ...] | None:
        return kernel.find_gpus(self._root)

    def observe(self, context: SourceContext) -> AsyncGenerator[Inventory, None]:
        return SysfsPoller(self._root, self._worker_command, context, self._stuck_workers).observe()
