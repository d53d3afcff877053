"""Connects the sources, health and resources, which together produce each snapshot."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from gpunode.config.settings import Config
from gpunode.daemon import systemd
from gpunode.daemon.control.health_commands import HealthCommands
from gpunode.daemon.machine import Machine
from gpunode.daemon.preparation import Preparation
from gpunode.health.attribution import PodAttributor
from gpunode.health.monitor import HealthMonitor
from gpunode.health.pollers import KernelLogPoller, SourcePoller
from gpunode.health.rules import ALLOCATE_FAILED
from gpunode.health.store import LedgerWriter
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import HardwareEvent, Inventory, Snapshot
from gpunode.resources.builder import ResourceBuilder
from gpunode.resources.pools import ignore_excluded_cards
from gpunode.util.clock import Clock
from gpunode.util.status_store import StatusStore
from gpunode.util.watchable import Watchable
from gpunode.vendors.interface import SourceContext, Vendor

# The agent's long-running tasks, by the name under which a failure is reported.
Tasks = dict[str, Callable[[], Awaitable[None]]]


class Pipeline:
    """Produces the snapshots that the consumers read.

    Pollers pass what they observe to the HealthMonitor, which updates the ledger. The
    ResourceBuilder adds what is to be advertised, and the result is published in `snapshots`.
    All of that happens in one turn of the event loop.
    """

    def __init__(
        self,
        machine: Machine,
        configs: Watchable[Config],
        allocations: AllocationTracker,
        statuses: StatusStore,
        clock: Clock,
    ) -> None:
        root, vendors = machine.root, machine.vendors
        self.snapshots = Watchable(Snapshot())
        self._machine = machine
        self._configs = configs
        self._statuses = statuses
        self._clock = clock
        self._writer = LedgerWriter(machine.store, statuses, clock)
        self.monitor = monitor = HealthMonitor(
            root,
            vendors,
            configs,
            self._writer,
            self._mark_excluded,
            self._publish,
            statuses,
            clock,
        )
        self.builder = ResourceBuilder(
            root,
            vendors,
            machine.advertised_file,
            configs,
            allocations,
            monitor.update_ledger,
            statuses,
            clock,
        )
        self._log_poller = KernelLogPoller(machine.kernel_log, vendors, monitor, statuses, clock)
        self._attributor = PodAttributor(allocations, monitor)
        self.health_commands = HealthCommands(
            monitor, self.snapshots, self._writer, self._attributor, clock
        )
        monitor.update_ledger()  # This publishes the first snapshot.

    def tasks(self) -> Tasks:
        vendors = self._machine.vendors
        return {
            **{f"{vendor.name} source": self._poller(vendor).run for vendor in vendors},
            "kernel log watch": self._log_poller.run,
            "event count": self.monitor.apply_event_batches,
            "rule update": self.monitor.follow_config,
            "pause timer": self.monitor.expire_maintenance,
            "ledger writer": self._writer.run,
            "pod attribution": self._attributor.run,
            **self.builder.tasks(),
        }

    async def save(self) -> None:
        """Writes the ledger before the agent stops. The tasks must still be running."""
        self.monitor.record_log_position()
        await self._writer.flush()

    def allocate_failed(self, resource_name: str, cause: str) -> None:
        """Reports a bug in Allocate as an event of each GPU of the resource."""
        if resource := self.snapshots.value.resources.get(resource_name):
            gpu_ids = dict.fromkeys(device.gpu_id for device in resource.devices)
            events = [HardwareEvent(ALLOCATE_FAILED, gpu_id, "plugin", cause) for gpu_id in gpu_ids]
            self.monitor.report_events({resource.inventory.vendor: events})

    def _publish(self, health: Snapshot) -> None:
        snapshot = self.builder.build(replace(health, simulated=self._machine.simulated))
        self.snapshots.set(snapshot)
        self._statuses.snapshot.set(snapshot)

    def _mark_excluded(self, inventory: Inventory) -> Inventory:
        config = self._configs.value
        profile = config.profiles.get(self.snapshots.value.profile or "", config.base_profile)
        return ignore_excluded_cards(inventory, profile.pools)

    def _poller(self, vendor: Vendor) -> SourcePoller:
        preparation = Preparation(vendor, self._machine.root, self._clock, systemd.is_confined())
        context = SourceContext(
            clock=self._clock,
            poll_interval=self.monitor.poll_interval,
            request_preparation=preparation.request,
            report_events=lambda events: self.monitor.report_events({vendor.name: events}),
            poll_requests=self.monitor.poll_requests,
            metrics=lambda: self._configs.value.metrics,
            releases=self.health_commands.releases,
            report_problem=partial(self._statuses.set_problems, f"{vendor.name} worker"),
        )
        return SourcePoller(vendor, context, self.monitor, self._log_poller.is_read)
