"""Puts the parts together and runs them."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Awaitable, Callable
from functools import partial

from gpunode import __version__
from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.errors import GpunodeError
from gpunode.base.tasks import cancel, first_of
from gpunode.config.settings import Config
from gpunode.daemon import systemd
from gpunode.daemon.checkups import Checkups
from gpunode.daemon.client import CONTROL_SOCKET
from gpunode.daemon.control import Command, ControlServer
from gpunode.daemon.logs import log_events, log_problems
from gpunode.daemon.machine import Machine
from gpunode.daemon.reloading import Reloader, forget_previous_config
from gpunode.daemon.summary import describe_status
from gpunode.daemon.supervisor import supervise
from gpunode.daemon.takeover import NodeFacts, Takeover
from gpunode.daemon.watch.wiring import Watch
from gpunode.exporter.server import Exporter
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import Snapshot, Status
from gpunode.node.announcer import Announcer
from gpunode.node.features_file import keep_features
from gpunode.node.mps_volumes import warn_of_hidden_memory
from gpunode.node.pod_ranges import remember_pod_ranges
from gpunode.node.publisher import NodePublisher
from gpunode.node.watcher import NodeWatcher
from gpunode.plugin.outcomes import Outcomes
from gpunode.plugin.rivals import RivalWatch

log = logging.getLogger(__name__)

# Enough for the sources to launch their workers.
HEAD_START = 0.005


class Agent:
    def __init__(
        self,
        machine: Machine,
        config: Config,
        load_config: Callable[[], Config],
        notifier: systemd.Notifier,
        clock: Clock,
    ) -> None:
        self.board = Board(Status(Snapshot()))
        self._machine = machine
        self._notifier = notifier
        self._clock = clock
        self._reloader = Reloader(config, load_config, self.board)
        self._reload_wanted = asyncio.Event()
        self._allocations = AllocationTracker(machine.root, clock)
        self._watch = Watch(machine, self._reloader.configs, self._allocations, self.board, clock)

    async def run_until_signalled(self) -> None:
        stop = asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._reload_wanted.set)
        loop.add_signal_handler(signal.SIGINT, stop.set)
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        log.info("gpunode %s started", __version__)
        await first_of(self.run(), stop.wait())

    async def run(self) -> None:
        tasks = [
            asyncio.create_task(supervise(name, part, self.board, self._clock))
            for name, part in self._parts().items()
        ]
        try:
            await asyncio.wait(tasks)
        finally:
            self._notifier.send("STOPPING=1", "STATUS=stopped")
            try:
                await self._watch.save()
            finally:
                await cancel(*tasks)

    def _parts(self) -> dict[str, Callable[[], Awaitable[None]]]:
        root, board, clock = self._machine.root, self.board, self._clock
        configs, monitor = self._reloader.configs, self._watch.monitor
        outcomes = Outcomes(board, clock, self._allocations, monitor.admission_failed)
        watcher = NodeWatcher(root, configs, board, clock)
        dialects = {each.unobserved.vendor: each.samples for each in self._machine.vendors}
        sockets = {each.unobserved.vendor: each.plugin_sockets for each in self._machine.vendors}
        rivals = RivalWatch(root, sockets, board, clock)
        takeover = Takeover(self._machine, dialects, configs, self._allocations, board, clock)
        commands = {
            "diff": Command(takeover.preview, takes=NodeFacts),
            "status": Command(self._status, is_read_only=True),
            "labels": Command(self._labels, is_read_only=True),
            "reload": Command(self._reloader.reload),
            # Changes nothing, but its errors quote a file that other users may not read.
            "preview-reload": Command(self._reloader.preview),
            **self._watch.commands,
        }
        return {
            **self._watch.parts(),
            "device plugin": partial(self._serve_plugins, outcomes, rivals),
            "node publisher": NodePublisher(root, configs, watcher.seen, board, clock).run,
            "node watcher": watcher.run,
            "pod range file": partial(remember_pod_ranges, root, board),
            "label file": partial(keep_features, root, board, clock),
            "event announcer": Announcer(root, configs, board, clock).run,
            "MPS volume check": partial(warn_of_hidden_memory, root, configs, board, clock),
            "exporter": Exporter(root, dialects, configs, board, clock).run,
            "allocation tracker": self._track_allocations,
            "checkup": Checkups(root, systemd.is_confined(), configs, board, clock).run,
            "control socket": ControlServer(root.path(CONTROL_SOCKET), commands, clock).run,
            "reload signal": self._reload_when_signalled,
            "upgrade clean-up": partial(forget_previous_config, root, configs),
            "problem log": partial(log_problems, board),
            "event log": partial(log_events, board),
            "status line": partial(systemd.show_status, self._notifier, board),
            "readiness signal": partial(systemd.signal_readiness, self._notifier, board, clock),
            "watchdog": partial(systemd.feed_watchdog, self._notifier, clock),
        }

    async def _serve_plugins(self, outcomes: Outcomes, rivals: RivalWatch) -> None:
        rivals.refresh()  # The first snapshot must leave a rival's files alone.
        # gRPC takes as long to load as a worker does, so the two overlap.
        await asyncio.sleep(HEAD_START)
        from gpunode.plugin.manager import serve_plugins

        root, snapshots = self._machine.root, self._watch.monitor.snapshots
        await serve_plugins(root, snapshots, outcomes, rivals, self.board, self._clock)

    async def _track_allocations(self) -> None:
        await asyncio.sleep(HEAD_START)  # It loads gRPC too.
        await self._allocations.run(self.board)

    async def _status(self) -> object:
        return describe_status(self.board.value)

    async def _labels(self) -> object:
        return dict(sorted(self.board.value.snapshot.labels.items()))

    async def _reload_when_signalled(self) -> None:
        while await self._reload_wanted.wait():
            self._reload_wanted.clear()
            with contextlib.suppress(GpunodeError):  # It is on the board, and so in the log.
                await self._reloader.reload()
