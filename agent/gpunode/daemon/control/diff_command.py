"""The agent's side of `gpunode diff`."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gpunode.config.settings import Config
from gpunode.daemon.machine import Machine
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import Certainty
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import in_thread
from gpunode.util.watchable import Watchable


@dataclass(frozen=True)
class NodeFacts:
    """What the command has read from the Node, and sends with its request."""

    capacity: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class DiffCommand:
    """Compares what kubelet has from other device plugins with what the agent would advertise."""

    machine: Machine
    configs: Watchable[Config]
    allocations: AllocationTracker
    statuses: StatusStore
    clock: Clock

    async def preview(self, node: NodeFacts) -> dict[str, Any]:
        view = await self.allocations.refresh()
        advertised = await self.allocations.client.list_advertised()
        if advertised is None or view.certainty is not Certainty.COMPLETE:
            raise GpunodeError(
                "kubelet does not list the advertised devices. Check that it is running."
            )
        return await in_thread(
            partial(self._build_report, advertised, view.allocations, node.capacity)
        )

    def _build_report(self, *kubelet_view: Any) -> dict[str, Any]:
        # These import gRPC and the metrics library, which would slow the agent's start.
        from gpunode.exporter.exposition import Exposition
        from gpunode.migration.preview import KubeletView, preview

        status, config = self.statuses.value, self.configs.value
        snapshot, machine = status.snapshot, self.machine
        profile = config.profiles.get(snapshot.profile or "", config.base_profile)
        metrics = Exposition(machine.vendor_metrics, self.clock).render(status, config.metrics)
        report = preview(
            machine.root, snapshot, machine.vendors, profile, KubeletView(*kubelet_view)
        )
        return report | {"labels": snapshot.labels, "metrics": metrics.decode()}
