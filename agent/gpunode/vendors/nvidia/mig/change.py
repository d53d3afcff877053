"""A change of layout from its plan to its record, and its return at boot."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from gpunode.config.mig import LayoutEntry
from gpunode.host.changes import Changes
from gpunode.host.processes import Process, named
from gpunode.util.errors import GpunodeError
from gpunode.util.files import make_public_directory
from gpunode.util.root import RUNTIME_DIRECTORY, Root
from gpunode.util.text import listed
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia import processes as users
from gpunode.vendors.nvidia.mig import deferral, store
from gpunode.vendors.nvidia.mig.apply import ImpossibleError, LayoutApplier, Outcome
from gpunode.vendors.nvidia.mig.placement import place, targets_of
from gpunode.vendors.nvidia.mig.state import MigGpu, Target
from gpunode.vendors.nvidia.nvml.report import awaits_fabric
from gpunode.vendors.nvidia.prepare import prepare

# Gone after a reboot, as the instances are.
RESTORED = f"{RUNTIME_DIRECTORY}/mig-restored"
# How long a GPU may take to join the fabric. At boot kubelet waits this long too, and the rest of
# gpunode-prepare.service's 300 s must suffice for loading the modules and for NVML.
FABRIC_SECONDS = 120

# The pods that hold any of these GPUs and slices.
PodsOn = Callable[[Collection[str]], Collection[str]]


@dataclass(frozen=True)
class MigPlan:
    gpus: Sequence[MigGpu]
    targets: Mapping[str, Target]

    @property
    def changing(self) -> list[MigGpu]:
        known = (gpu for gpu in self.gpus if gpu.address in self.targets and not gpu.failure)
        return [gpu for gpu in known if not gpu.meets(self.targets[gpu.address])]

    def pods(self, pods_on: PodsOn) -> list[str]:
        ids = [each for gpu in self.changing for each in (gpu.uuid, *gpu.slice_ids)]
        return sorted(pods_on(ids)) if ids else []

    @property
    def actions(self) -> list[str]:
        return [self.action(gpu) for gpu in self.changing]

    def action(self, gpu: MigGpu) -> str:
        target = self.targets[gpu.address]
        if gpu.is_cut_off and gpu.current.devices == target.devices:
            return f"create the slices of GPU {gpu.index} again, once it has joined the fabric"
        return f"change GPU {gpu.index} from {gpu.current} to {target}"

    def changes(self) -> Changes:
        """Raises if it is known not to fit."""
        changes = Changes(actions=self.actions)
        for gpu in self.changing:
            target = self.targets[gpu.address]
            if gpu.shapes:
                place(gpu, target)
            elif target.devices:
                changes.notes.append(f"Whether that fits GPU {gpu.index} shows once MIG is on.")
        return changes


class Repartition:
    def __init__(
        self,
        root: Root,
        worker_command: Sequence[str],
        fabric_seconds: float = FABRIC_SECONDS,
        needs_fabric: bool = True,
    ) -> None:
        self._root = root
        self._fabric_seconds = fabric_seconds
        self._divider = LayoutApplier(worker_command, needs_fabric)

    def plan(self, layout: Sequence[LayoutEntry] | None) -> MigPlan:
        """With no layout, for the stored one."""
        if layout is None and not (stored := store.load(self._root)):
            raise GpunodeError("no layout is stored: name a file and one of its layouts")
        gpus = self._divider.survey()
        return MigPlan(gpus, stored if layout is None else targets_of(layout, gpus))

    def apply(
        self, plan: MigPlan, pods_on: PodsOn, paused: AbstractContextManager[None], dry_run: bool
    ) -> Changes:
        """While `paused`, the agent has let go of the driver and no pod is admitted."""
        changes, before = plan.changes(), store.load_or_nothing(self._root)
        self._refuse_busy(plan, pods_on)
        if not changes.actions:
            return self._remember(before | self._in_force(plan), dry_run)
        if dry_run:
            return changes
        with paused:
            self._refuse_busy(plan := MigPlan(self._divider.survey(), plan.targets), pods_on)
            deferred = deferral.load(self._root)
            # First, so that a boot or a second run finishes what is cut short.
            store.store(self._root, before | self._in_force(plan))
            try:
                return self._carry_out(plan, self._fabric_seconds, is_strict=True)
            except ImpossibleError:
                store.store(self._root, before)
                deferral.store(self._root, deferred)
                raise

    def keep(self, dry_run: bool) -> Changes:
        gpus = self._divider.survey() if kernel.find_host_gpus(self._root) else []
        return self._remember({gpu.address: gpu.current for gpu in gpus if gpu.is_enabled}, dry_run)

    def restore(
        self,
        locked: AbstractContextManager[None],
        paused: AbstractContextManager[None],
        dry_run: bool,
    ) -> Changes:
        """Restores the stored layout once in each boot, for the pods that kubelet has booked.

        Later calls only finish the GPUs that had to wait for the fabric. The host is `locked` only
        if something may be left to do, and the agent `paused` only if a GPU is to change.
        """
        if not self._may_need_restoring():
            return Changes()
        if dry_run:
            return Changes(actions=self._plan_restoring(dry_run).actions)
        with locked:
            # A `mig apply` may have done the work while we waited for the lock.
            if not self._may_need_restoring():
                return Changes()
            if not self._plan_restoring(dry_run).changing:
                self._mark_restored()
                return Changes()
            with paused:
                # Planned again, since a job may have started before the pause.
                return self._restore(self._plan_restoring(dry_run))

    def _may_need_restoring(self) -> bool:
        root = self._root
        load = deferral.load if root.exists(RESTORED) else store.load
        return kernel.is_loaded(root) and bool(load(root))

    def _plan_restoring(self, dry_run: bool) -> MigPlan:
        """The first time in a boot, a plan for every idle GPU. Later, for the deferred ones.

        Pods may be running by then. So a later plan has only the GPUs that have joined the fabric
        and have MIG on and no instances, on which no job can run, and which need no reset. A GPU
        that someone has changed meanwhile is no longer deferred.
        """
        stored = self.plan(None)
        if not self._root.exists(RESTORED):
            idle = [gpu for gpu in stored.gpus if gpu.is_enabled is not None and not gpu.pids]
            return MigPlan(idle, stored.targets)
        deferred = deferral.load(self._root)
        gpus = [gpu for gpu in stored.gpus if gpu.address in deferred]
        empty = [g for g in gpus if g.is_enabled and not g.is_pending and not g.instances]
        if not dry_run:
            deferral.store(self._root, deferred - {g.address for g in gpus if g not in empty})
        joined = [g for g in empty if not awaits_fabric(g.fabric_state, g.fabric_status)]
        return MigPlan(joined, stored.targets)

    def _restore(self, plan: MigPlan) -> Changes:
        root = self._root
        is_first = not root.exists(RESTORED)
        # Before the work, since a later try could be under running pods.
        self._mark_restored()
        if not plan.changing:
            return Changes()
        try:
            return self._carry_out(plan, self._fabric_seconds if is_first else 0, is_strict=False)
        except GpunodeError:
            if not is_first:
                # The agent would ask again and again, and each try withdraws the other GPUs too.
                deferral.store(root, deferral.load(root) - {gpu.address for gpu in plan.changing})
            raise

    def _carry_out(self, plan: MigPlan, fabric_seconds: float, is_strict: bool) -> Changes:
        """Changes the plan's GPUs, and returns what was done.

        If `is_strict`, a target that does not fit stops the whole change, and a GPU that does not
        join the fabric in time is an error and not a warning.
        """
        root, changing = self._root, plan.changing
        others = deferral.load(root) - {gpu.address for gpu in changing}
        # Before the wait, so that the GPUs still get their slices if this process is killed in it.
        deferral.store(root, others | {gpu.address for gpu in changing if gpu.fabric_state})
        outcome = self._divider.divide(changing, plan.targets, is_strict, fabric_seconds)
        unjoined = [gpu for gpu in changing if gpu.uuid in outcome.unjoined]
        after = MigPlan(self._divider.survey(), plan.targets)
        self._remember(store.load(root) | self._in_force(after), dry_run=False)
        try:
            list(prepare(root, dry_run=False))
        finally:
            # Last, since the agent takes this to mean that the slices are ready for pods.
            deferral.store(root, others | {gpu.address for gpu in unjoined})

        changes = self._report(plan, after, outcome)
        if unjoined and is_strict:
            raise GpunodeError(" ".join(changes.warnings))
        return changes

    def _report(self, plan: MigPlan, after: MigPlan, outcome: Outcome) -> Changes:
        """Returns what was done and what is left to do, or raises if a GPU failed."""
        changing = plan.changing
        unjoined = [gpu for gpu in changing if gpu.uuid in outcome.unjoined]
        changes = Changes(actions=[plan.action(gpu) for gpu in changing if gpu not in unjoined])
        attempted = {gpu.index for gpu in changing if gpu not in unjoined}
        unmet = [gpu for gpu in after.changing if gpu.index in attempted]
        if unjoined:
            changes.warnings.append(
                f"GPU {listed(str(gpu.index) for gpu in unjoined)} has not joined the NVSwitch "
                f"fabric, and has no slices yet, since they would keep it out. {deferral.FIX}"
            )
        # By index, since a GPU that has failed no longer tells its UUID.
        causes = {gpu.index: _describe_unmet(gpu) for gpu in unmet if not gpu.is_pending}
        causes |= {g.index: g.failure for g in after.gpus if g.failure and g.index in attempted}
        causes |= {
            g.index: outcome.failures[g.uuid] for g in changing if g.uuid in outcome.failures
        }
        if failed := [f"GPU {index}: {cause}" for index, cause in sorted(causes.items())]:
            error = f"{listed(failed)}. `gpunode mig apply` goes on from here."
            raise GpunodeError(" ".join([error, *changes.warnings]))
        if waiting := [str(gpu.index) for gpu in unmet]:
            holders = users.holders(self._root)
            cause = f" Or stop {holders}, and apply it again." if holders else ""
            warning = f"A reboot is needed: GPU {listed(waiting)} cannot be reset now.{cause}"
            changes += Changes(warnings=[warning], reboot_needed=True)
        return changes

    def _refuse_busy(self, plan: MigPlan, pods_on: PodsOn) -> None:
        processes = (Process(self._root, pid) for gpu in plan.changing for pid in gpu.pids)
        jobs = named(each for each in processes if not users.is_service(each))
        if who := listed(plan.pods(pods_on)) or jobs:
            raise GpunodeError(
                f"the GPUs that would change are in use by {who}: end those, or use mig.yml, "
                "which evicts pods. Nothing was changed."
            )

    def _in_force(self, plan: MigPlan) -> dict[str, Target]:
        """The targets, with the places of the instances where they are met."""
        met = (g for g in plan.gpus if g.address in plan.targets and g not in plan.changing)
        return {**plan.targets, **{gpu.address: gpu.current for gpu in met if not gpu.failure}}

    def _remember(self, targets: Mapping[str, Target], dry_run: bool) -> Changes:
        is_damaged = not (stored := store.load_or_nothing(self._root)) and self._root.exists(
            store.FILE
        )
        is_new = targets != stored or is_damaged
        if not dry_run and (is_new or targets):
            store.store(self._root, targets)
            self._mark_restored()
        return Changes(actions=["remember the layout for each boot"] if is_new else [])

    def _mark_restored(self) -> None:
        make_public_directory(self._root.path(RUNTIME_DIRECTORY))
        self._root.path(RESTORED).touch()


def _describe_unmet(gpu: MigGpu) -> str:
    if gpu.is_cut_off:
        return "it left the fabric after it was divided, so check that nvidia-persistenced runs"
    return f"it has {gpu.current}"
