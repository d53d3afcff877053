"""Answers `gpunode diff`."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.errors import GpunodeError
from gpunode.base.latest import Latest
from gpunode.base.tasks import in_thread
from gpunode.config.settings import Config
from gpunode.daemon.machine import Machine
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import Certainty

if TYPE_CHECKING:
    from gpunode.exporter.exposition import Dialects


@dataclass(frozen=True)
class NodeFacts:
    capacity: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Takeover:
    machine: Machine
    dialects: "Dialects"
    configs: Latest[Config]
    allocations: AllocationTracker
    board: Board
    clock: Clock

    async def preview(self, node: NodeFacts) -> dict[str, Any]:
        view = await self.allocations.refresh()
        advertised = await self.allocations.client.list_advertised()
        if advertised is None or view.certainty is not Certainty.COMPLETE:
            raise GpunodeError("kubelet does not say what is advertised: see whether it runs")
        return await in_thread(partial(self._work_out, advertised, view.allocations, node.capacity))

    def _work_out(self, *of_kubelet: Any) -> dict[str, Any]:
        from gpunode.exporter.exposition import Exposition
        from gpunode.takeover.preview import KubeletView, preview

        status, config = self.board.value, self.configs.value
        snapshot, machine = status.snapshot, self.machine
        serving = config.profiles.get(snapshot.profile or "", config.serving)
        metrics = Exposition(self.dialects, self.clock).render(status, config.metrics)
        report = preview(machine.root, snapshot, machine.vendors, serving, KubeletView(*of_kubelet))
        return report | {"labels": snapshot.labels, "metrics": metrics.decode()}
