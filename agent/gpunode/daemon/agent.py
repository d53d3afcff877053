"""Builds the agent's tasks and runs them until the agent is stopped."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable
from functools import partial

from gpunode import __version__
from gpunode.config.settings import Config
from gpunode.daemon import systemd
from gpunode.daemon.consumers import CONSUMERS, GRPC_IMPORT_DELAY, ConsumerContext
from gpunode.daemon.machine import Machine
from gpunode.daemon.pipeline import Pipeline, Tasks
from gpunode.daemon.reloading import Reloader, forget_previous_config
from gpunode.daemon.supervisor import supervise
from gpunode.deviceplugin.handover import Handover
from gpunode.deviceplugin.hold.agent_restart import until_kubelet_has_started
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import Snapshot, Status
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import cancel, first_of

log = logging.getLogger(__name__)

# How long a restart waits for a starting kubelet to get the device lists.
KUBELET_START_DEADLINE = 20
# The time that a restart asks of systemd. It covers that wait, the handover and saving the ledger.
RESTART_SECONDS = 45


class Agent:
    """The long-running service: the pipeline, its consumers, and reporting to systemd."""

    def __init__(
        self,
        machine: Machine,
        config: Config,
        load_config: Callable[[], Config],
        notifier: systemd.Notifier,
        clock: Clock,
    ) -> None:
        self.statuses = StatusStore(Status(Snapshot()))
        self._machine = machine
        self._notifier = notifier
        self._clock = clock
        self._reloader = Reloader(config, load_config, self.statuses)
        self._reload_requested = asyncio.Event()
        self._handover = Handover(clock)
        self._allocations = AllocationTracker(machine.root, clock)
        self._pipeline = Pipeline(
            machine, self._reloader.configs, self._allocations, self.statuses, clock
        )

    async def run_until_signalled(self) -> None:
        """Runs until SIGINT or SIGTERM. SIGHUP reloads the configuration.

        gpunode.service sends SIGINT for a restart, and SIGTERM for a stop.
        """
        stop, restart = asyncio.Event(), asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._reload_requested.set)
        loop.add_signal_handler(signal.SIGINT, (restart if systemd.is_confined() else stop).set)
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        log.info("gpunode %s started", __version__)
        self._handover.inherit(self._notifier.take_stored_sockets())
        await first_of(self.run(), stop.wait(), self._hand_over_when(restart))

    async def run(self) -> None:
        """Runs every task under supervision until cancelled, and then saves the ledger."""
        tasks = [
            asyncio.create_task(supervise(name, task, self.statuses, self._clock))
            for name, task in self._tasks().items()
        ]
        try:
            await asyncio.wait(tasks)
        finally:
            self._notifier.send("STOPPING=1", "STATUS=stopped")
            try:
                await self._pipeline.save()
            finally:
                await cancel(*tasks)

    async def _hand_over_when(self, restart: asyncio.Event) -> None:
        """Waits for a restart, and then leaves kubelet's connections to the next agent."""
        await restart.wait()
        self._notifier.send(f"EXTEND_TIMEOUT_USEC={RESTART_SECONDS * 1_000_000}")
        await first_of(
            until_kubelet_has_started(self._machine.root, self.statuses),
            self._clock.sleep(KUBELET_START_DEADLINE),
        )
        if sockets := await self._handover.detach():
            self._notifier.store_sockets(sockets)
            log.info("passed kubelet's connections on to the next agent")

    def _tasks(self) -> Tasks:
        statuses, notifier, clock = self.statuses, self._notifier, self._clock
        context = ConsumerContext(
            self._machine,
            self._reloader,
            self._pipeline,
            self._allocations,
            self._handover,
            statuses,
            clock,
        )
        tasks = self._pipeline.tasks()
        for consumer in CONSUMERS:
            tasks |= consumer(context)
        return tasks | {
            "allocation tracker": self._track_allocations,
            "reload signal": self._reload_when_signalled,
            "upgrade clean-up": partial(
                forget_previous_config, self._machine.root, self._reloader.configs
            ),
            "status line": partial(systemd.show_status, notifier, statuses),
            "readiness signal": partial(systemd.signal_readiness, notifier, statuses, clock),
            "watchdog": partial(systemd.feed_watchdog, notifier, clock),
        }

    async def _track_allocations(self) -> None:
        await asyncio.sleep(GRPC_IMPORT_DELAY)
        await self._allocations.run(self.statuses)

    async def _reload_when_signalled(self) -> None:
        while await self._reload_requested.wait():
            self._reload_requested.clear()
            # A failed reload is already reported as a problem, and so is in the log.
            with contextlib.suppress(GpunodeError):
                await self._reloader.reload()
