"""Puts together the parts that get from the hardware to the snapshot."""

from collections.abc import Awaitable, Callable
from functools import partial

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.latest import Latest
from gpunode.config.settings import Config
from gpunode.daemon import systemd
from gpunode.daemon.machine import Machine
from gpunode.daemon.offers.dispatcher import Dispatcher
from gpunode.daemon.preparation import Preparation
from gpunode.daemon.watch.attribution import Attribution
from gpunode.daemon.watch.desk import Desk
from gpunode.daemon.watch.keeper import Keeper
from gpunode.daemon.watch.log_watch import LogWatch
from gpunode.daemon.watch.monitor import Monitor
from gpunode.daemon.watch.tracker import Tracker
from gpunode.hardware.vendor import Services, Vendor
from gpunode.kubelet.allocations import AllocationTracker


class Watch:
    def __init__(
        self,
        machine: Machine,
        configs: Latest[Config],
        allocations: AllocationTracker,
        board: Board,
        clock: Clock,
    ) -> None:
        self._machine = machine
        self._configs = configs
        self._board = board
        self._clock = clock
        self._keeper = Keeper(machine.store, board, clock)
        self.dispatcher = Dispatcher(machine, configs, allocations, board, clock)
        self.monitor = Monitor(
            machine, configs, self._keeper, self.dispatcher.complete, board, clock
        )
        self._log_watch = LogWatch(machine, self.monitor, board, clock)
        self._attribution = Attribution(allocations, self.monitor)
        self._desk = Desk(self.monitor, self._keeper, self._attribution, clock)
        self.commands = self._desk.commands

    def parts(self) -> dict[str, Callable[[], Awaitable[None]]]:
        vendors = self._machine.vendors
        return {
            **{f"{each.unobserved.vendor} source": self._tracker(each).run for each in vendors},
            "kernel log watch": self._log_watch.run,
            "event count": self.monitor.count_events,
            "rule update": self.monitor.follow_config,
            "pause timer": self.monitor.expire_maintenance,
            "ledger keeper": self._keeper.run,
            "pod attribution": self._attribution.run,
            **self.dispatcher.parts(self.monitor.change),
        }

    async def save(self) -> None:
        """Before a stop, while the parts still run."""
        self.monitor.note_log_position()
        await self._keeper.flush()

    def _tracker(self, vendor: Vendor) -> Tracker:
        services = Services(
            self._clock,
            self.monitor.poll_interval,
            Preparation(vendor, self._machine.root, self._clock, systemd.is_confined()).request,
            lambda signals: self.monitor.hear({vendor.unobserved.vendor: signals}),
            self.monitor.nudges,
            lambda: self._configs.value.metrics,
            self._desk.releases,
            partial(self._board.report, f"{vendor.unobserved.vendor} worker"),
        )
        return Tracker(vendor, services, self.monitor, self._log_watch.is_read)
