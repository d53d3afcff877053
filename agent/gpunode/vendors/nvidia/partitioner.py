"""What `gpunode mig` does: changes a MIG layout, given the host's pods and health ledger."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from gpunode.config.compat.mig_parted import read_layout
from gpunode.host.changes import Changes
from gpunode.model import Certainty, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.interface import PartitionContext, Pause
from gpunode.vendors.nvidia.mig.change import LayoutManager, MigPlan


class MigPartitioner:
    """The Partitioner interface for NVIDIA's GPUs. Its files are in mig-parted's format."""

    def __init__(
        self, root: Root, worker_command: Sequence[str], context: PartitionContext
    ) -> None:
        self._context = context
        needs_fabric = context.withdraws(problem_ids.FABRIC_NOT_READY)
        self._layouts = LayoutManager(root, worker_command, needs_fabric=needs_fabric)

    def plan(self, file: Path | None, layout: str | None) -> tuple[Changes, list[str]]:
        plan = self._plan(file, layout)
        changes, pods = plan.changes(), plan.pods(self._pods_on)
        changes.warnings += self._remaining_faults(plan)
        changes.warnings += (
            [f"These pods use the GPUs that would change: {listed(pods)}."] if pods else []
        )
        return changes, pods

    def apply(self, file: Path | None, layout: str | None, pause: Pause, dry_run: bool) -> Changes:
        plan = self._plan(file, layout)
        changes = self._layouts.apply(plan, self._pods_on, pause.paused(), dry_run)
        if not dry_run and not plan.changing:
            pause.end_abandoned()
        changes.warnings += self._remaining_faults(plan)
        return changes

    def keep(self, dry_run: bool) -> Changes:
        return self._layouts.keep(dry_run)

    def restore(self, lock: AbstractContextManager[None], pause: Pause, dry_run: bool) -> Changes:
        return self._layouts.restore(lock, pause.paused(), dry_run)

    def _plan(self, file: Path | None, layout: str | None) -> MigPlan:
        return self._layouts.plan(read_layout(file, layout) if file else None)

    def _remaining_faults(self, plan: MigPlan) -> list[str]:
        """Returns a warning for each changing GPU with a fault that a new layout does not clear."""
        return [
            f"GPU {gpu.index} is withdrawn for {listed(codes)}, which a new layout does not "
            f"clear. `gpunode explain {gpu.address}` says what does."
            for gpu in plan.changing
            if (codes := self._context.lasting_faults(gpu.uuid))
        ]

    def _pods_on(self, hardware_ids: Collection[str]) -> set[str]:
        """Returns the pods to which any of these GPUs or MIG devices is allocated."""
        # gRPC is slow to import, and restoring the layout at boot does not need it.
        from gpunode.kubelet.allocations import AllocationTracker

        view = asyncio.run(AllocationTracker(self._context.host_root, Clock()).in_use())
        if view.certainty is not Certainty.COMPLETE:
            raise GpunodeError(
                "kubelet does not say which GPUs are allocated to pods: check that it is running"
            )
        return {
            allocation.owner
            for allocation in view.allocations
            if allocation.hardware_ids_among(hardware_ids)
        }
