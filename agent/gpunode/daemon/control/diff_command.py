"""Answers `gpunode diff`."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from gpunode.config.settings import Config
from gpunode.daemon.machine import Machine
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import Certainty
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import in_thread
from gpunode.util.watchable import Watchable

if TYPE_CHECKING:
    from gpunode.exporter.exposition import VendorMetrics


@dataclass(frozen=True)
class NodeFacts:
    capacity: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class DiffCommand:
    machine: Machine
    vendor_metrics: "VendorMetrics"
    configs: Watchable[Config]
    allocations: AllocationTracker
    statuses: StatusStore
    clock: Clock

    async def preview(self, node: NodeFacts) -> dict[str, Any]:
        view = await self.allocations.refresh()
        advertised = await self.allocations.client.list_advertised()
        if advertised is None or view.certainty is not Certainty.COMPLETE:
            raise GpunodeError("kubelet does not say what is advertised: see whether it runs")
        return await in_thread(partial(self._work_out, advertised, view.allocations, node.capacity))

    def _work_out(self, *of_kubelet: Any) -> dict[str, Any]:
        from gpunode.exporter.exposition import Exposition
        from gpunode.migration.preview import KubeletView, preview

        status, config = self.statuses.value, self.configs.value
        snapshot, machine = status.snapshot, self.machine
        profile = config.profiles.get(snapshot.profile or "", config.base_profile)
        metrics = Exposition(self.vendor_metrics, self.clock).render(status, config.metrics)
        report = preview(machine.root, snapshot, machine.vendors, profile, KubeletView(*of_kubelet))
        return report | {"labels": snapshot.labels, "metrics": metrics.decode()}
