"""Plans, applies and stores a change of MIG layout, and restores the stored layout at boot."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from gpunode.config.compat.mig_parted import LayoutEntry
from gpunode.host.changes import Changes
from gpunode.host.processes import Process, describe_processes
from gpunode.util.errors import GpunodeError
from gpunode.util.files import make_public_directory
from gpunode.util.root import RUNTIME_DIRECTORY, Root
from gpunode.util.text import listed
from gpunode.vendors.nvidia import kernel, processes
from gpunode.vendors.nvidia.mig import deferral, store
from gpunode.vendors.nvidia.mig.apply import LayoutApplier, LayoutDoesNotFitError, UnfinishedGpus
from gpunode.vendors.nvidia.mig.placement import place_instances, resolve_layout
from gpunode.vendors.nvidia.mig.state import GpuLayout, MigGpu
from gpunode.vendors.nvidia.nvml.report import awaits_fabric
from gpunode.vendors.nvidia.prepare import prepare

# This file exists once the layout has been restored in this boot. A reboot deletes it, just as a
# reboot destroys the GPU instances.
RESTORED_MARKER = f"{RUNTIME_DIRECTORY}/mig-restored"
# How long a GPU may take to join the fabric. At boot kubelet waits this long too, and the rest of
# gpunode-prepare.service's 300 s must be enough to load the modules and start NVML.
FABRIC_SECONDS = 120

# A function that returns the pods to which any of these GPUs and MIG devices are allocated.
PodLookup = Callable[[Collection[str]], Collection[str]]


@dataclass(frozen=True)
class MigPlan:
    """The GPUs as they are now, and the target of each by PCI address."""

    gpus: Sequence[MigGpu]
    targets: Mapping[str, GpuLayout]

    @property
    def changing(self) -> list[MigGpu]:
        """The readable GPUs that differ from their targets."""
        return [gpu for gpu in self._selected if not gpu.matches(self.targets[gpu.address])]

    @property
    def actions(self) -> list[str]:
        return [self.action(gpu) for gpu in self.changing]

    def action(self, gpu: MigGpu) -> str:
        """Returns the change to one GPU, as an action for `Changes`."""
        target = self.targets[gpu.address]
        if gpu.is_cut_off and gpu.current.devices == target.devices:
            return f"recreate the MIG devices of GPU {gpu.index} once it has joined the fabric"
        return f"change GPU {gpu.index} from {gpu.current} to {target}"

    def changes(self) -> Changes:
        """Returns what would change. Raises GpunodeError if a target is known not to fit."""
        changes = Changes(actions=self.actions)
        for gpu in self.changing:
            target = self.targets[gpu.address]
            if gpu.profiles:
                place_instances(gpu, target)
            elif target.devices:
                changes.notes.append(
                    f"Whether the layout fits GPU {gpu.index} can be checked only once MIG is on."
                )
        return changes

    def pods(self, find_pods: PodLookup) -> list[str]:
        """Returns the pods that use the GPUs which would change."""
        uuids = [uuid for gpu in self.changing for uuid in (gpu.uuid, *gpu.mig_device_uuids)]
        return sorted(find_pods(uuids)) if uuids else []

    def targets_to_store(self) -> dict[str, GpuLayout]:
        """Returns the targets, with the placements of the GPUs that already match theirs."""
        matching = (gpu for gpu in self._selected if gpu.matches(self.targets[gpu.address]))
        return {**self.targets, **{gpu.address: gpu.current for gpu in matching}}

    @property
    def _selected(self) -> list[MigGpu]:
        return [gpu for gpu in self.gpus if gpu.address in self.targets and not gpu.failure]


class LayoutManager:
    """Changes, stores and restores the MIG layout of one host."""

    def __init__(
        self,
        root: Root,
        worker_command: Sequence[str],
        fabric_seconds: float = FABRIC_SECONDS,
        needs_fabric: bool = True,
    ) -> None:
        self._root = root
        self._fabric_seconds = fabric_seconds
        self._applier = LayoutApplier(worker_command, needs_fabric)

    def plan(self, layout: Sequence[LayoutEntry] | None) -> MigPlan:
        """Returns the plan for a layout, or for the stored layout if `layout` is None."""
        if layout is None and not (stored := store.load(self._root)):
            raise GpunodeError("no layout is stored: name a mig-parted file and a layout in it")
        gpus = self._applier.read_gpus()
        return MigPlan(gpus, stored if layout is None else resolve_layout(layout, gpus))

    def apply(
        self,
        plan: MigPlan,
        find_pods: PodLookup,
        paused: AbstractContextManager[None],
        dry_run: bool,
    ) -> Changes:
        """Applies a plan and stores its layout. Refuses if a GPU that would change is in use.

        The GPUs are changed inside `paused`, during which the agent has closed the driver and no
        pod is admitted.
        """
        changes, stored = plan.changes(), store.load_or_empty(self._root)
        self._refuse_if_in_use(plan, find_pods)
        if not changes.actions:
            return self._store_layout(stored | plan.targets_to_store(), dry_run)
        if dry_run:
            return changes
        with paused:
            plan = MigPlan(self._applier.read_gpus(), plan.targets)
            self._refuse_if_in_use(plan, find_pods)
            deferred = deferral.load(self._root)
            # The layout is stored first, so that a boot or a second run finishes an interrupted
            # change.
            store.save(self._root, stored | plan.targets_to_store())
            try:
                return self._change_gpus(plan, self._fabric_seconds, is_strict=True)
            except LayoutDoesNotFitError:
                store.save(self._root, stored)
                deferral.save(self._root, deferred)
                raise

    def keep(self, dry_run: bool) -> Changes:
        """Stores the layout that the GPUs have now, so that each boot restores it."""
        gpus = self._applier.read_gpus() if kernel.find_host_gpus(self._root) else []
        current = {gpu.address: gpu.current for gpu in gpus if gpu.is_enabled}
        return self._store_layout(current, dry_run)

    def restore(
        self,
        locked: AbstractContextManager[None],
        paused: AbstractContextManager[None],
        dry_run: bool,
    ) -> Changes:
        """Restores the stored layout once in each boot, for pods that were allocated MIG devices.

        Later calls only finish the GPUs that had to wait for the fabric. The host is `locked` only
        if something may be left to do, and the agent is `paused` only if a GPU is to change.
        """
        if not self._may_need_restoring():
            return Changes()
        if dry_run:
            return Changes(actions=self._plan_restore(dry_run).actions)
        with locked:
            # `gpunode mig apply` may have done the work during the wait for the lock.
            if not self._may_need_restoring():
                return Changes()
            if not self._plan_restore(dry_run).changing:
                self._mark_restored()
                return Changes()
            with paused:
                # The plan is made again, since a job may have started before the pause.
                return self._restore(self._plan_restore(dry_run))

    def _may_need_restoring(self) -> bool:
        root = self._root
        load = deferral.load if root.exists(RESTORED_MARKER) else store.load
        return kernel.is_loaded(root) and bool(load(root))

    def _plan_restore(self, dry_run: bool) -> MigPlan:
        """Returns a plan for all idle GPUs the first time in a boot, and later for deferred ones.

        Pods may be running by the time of a later call. Its plan therefore has only the GPUs that
        have joined the fabric, have MIG on and have no GPU instances. No job can be running on
        those, and they need no reset. A GPU that someone else has changed stops being deferred.
        """
        stored = self.plan(None)
        if not self._root.exists(RESTORED_MARKER):
            idle = [gpu for gpu in stored.gpus if gpu.is_enabled is not None and not gpu.pids]
            return MigPlan(idle, stored.targets)
        deferred = deferral.load(self._root)
        gpus = [gpu for gpu in stored.gpus if gpu.address in deferred]
        empty = [gpu for gpu in gpus if gpu.is_enabled and not gpu.is_pending and not gpu.instances]
        if not dry_run:
            deferral.save(self._root, deferred - {gpu.address for gpu in gpus if gpu not in empty})
        joined = [gpu for gpu in empty if not awaits_fabric(gpu.fabric_state, gpu.fabric_status)]
        return MigPlan(joined, stored.targets)

    def _restore(self, plan: MigPlan) -> Changes:
        root = self._root
        is_first = not root.exists(RESTORED_MARKER)
        # The marker is written before the work, since a second attempt could find pods running.
        self._mark_restored()
        if not plan.changing:
            return Changes()
        try:
            return self._change_gpus(plan, self._fabric_seconds if is_first else 0, is_strict=False)
        except GpunodeError:
            if not is_first:
                # If these GPUs stayed deferred, the agent would request a restore again and again,
                # and the pause for each attempt withdraws the other GPUs too.
                deferral.save(root, deferral.load(root) - {gpu.address for gpu in plan.changing})
            raise

    def _change_gpus(self, plan: MigPlan, fabric_seconds: float, is_strict: bool) -> Changes:
        """Changes the plan's GPUs, and returns what was done.

        If `is_strict`, a target that does not fit stops the whole change, and a GPU that does not
        join the fabric in time is an error instead of a warning.
        """
        root, changing = self._root, plan.changing
        still_deferred = deferral.load(root) - {gpu.address for gpu in changing}
        # The GPUs are deferred before the wait for the fabric, so that they still get their MIG
        # devices if this process is killed while it waits.
        deferral.save(root, still_deferred | {gpu.address for gpu in changing if gpu.fabric_state})
        unfinished = self._applier.apply(changing, plan.targets, is_strict, fabric_seconds)
        unjoined = {gpu.address for gpu in changing if gpu.uuid in unfinished.unjoined}
        after = MigPlan(self._applier.read_gpus(), plan.targets)
        self._store_layout(store.load(root) | after.targets_to_store(), dry_run=False)
        try:
            list(prepare(root, dry_run=False))
        finally:
            # This comes last, because the agent takes the end of a deferral to mean that the MIG
            # devices are ready for pods.
            deferral.save(root, still_deferred | unjoined)

        changes = self._report(plan, after, unfinished)
        if unjoined and is_strict:
            raise GpunodeError(" ".join(changes.warnings))
        return changes

    def _report(self, plan: MigPlan, after: MigPlan, unfinished: UnfinishedGpus) -> Changes:
        """Returns what was done and what is left to do. Raises GpunodeError if a GPU failed."""
        changing, failures = plan.changing, unfinished.failures
        unjoined = [gpu for gpu in changing if gpu.uuid in unfinished.unjoined]
        changes = Changes(actions=[plan.action(gpu) for gpu in changing if gpu not in unjoined])
        # GPUs are matched by index, because a GPU that has failed does not report its UUID.
        attempted = {gpu.index for gpu in changing if gpu not in unjoined}
        differing = [gpu for gpu in after.changing if gpu.index in attempted]
        if unjoined:
            changes.warnings.append(
                f"GPU {listed(str(gpu.index) for gpu in unjoined)} has not joined the NVSwitch "
                "fabric. Its MIG devices have not been created yet, because they would keep it "
                f"from joining. {deferral.FIX}"
            )
        causes = {gpu.index: _describe_difference(gpu) for gpu in differing if not gpu.is_pending}
        for gpu in after.gpus:
            if gpu.failure and gpu.index in attempted:
                causes[gpu.index] = gpu.failure
        causes |= {gpu.index: failures[gpu.uuid] for gpu in changing if gpu.uuid in failures}
        if failed := [f"GPU {index}: {cause}" for index, cause in sorted(causes.items())]:
            error = f"{listed(failed)}. Run `gpunode mig apply` to finish the change."
            raise GpunodeError(" ".join([error, *changes.warnings]))
        if pending := listed(str(gpu.index) for gpu in differing):
            warning = f"A reboot is needed: GPU {pending} cannot be reset to change its MIG mode."
            if holders := processes.holders(self._root):
                warning += f" To avoid the reboot, stop {holders} and apply the layout again."
            changes += Changes(warnings=[warning], reboot_needed=True)
        return changes

    def _refuse_if_in_use(self, plan: MigPlan, find_pods: PodLookup) -> None:
        running = (Process(self._root, pid) for gpu in plan.changing for pid in gpu.pids)
        jobs = describe_processes(
            process for process in running if not processes.is_service(process)
        )
        if users := listed(plan.pods(find_pods)) or jobs:
            raise GpunodeError(
                f"the GPUs that would change are in use by {users}. Stop those first, or use the "
                "mig.yml playbook, which evicts pods. Nothing was changed."
            )

    def _store_layout(self, targets: Mapping[str, GpuLayout], dry_run: bool) -> Changes:
        """Stores the targets, and marks them as restored in this boot."""
        stored = store.load_or_empty(self._root)
        is_damaged = not stored and self._root.exists(store.FILE)
        is_new = targets != stored or is_damaged
        if not dry_run and (is_new or targets):
            store.save(self._root, targets)
            self._mark_restored()
        return Changes(actions=["store the layout, to restore it at each boot"] if is_new else [])

    def _mark_restored(self) -> None:
        make_public_directory(self._root.path(RUNTIME_DIRECTORY))
        self._root.path(RESTORED_MARKER).touch()


def _describe_difference(gpu: MigGpu) -> str:
    """Returns why a GPU still differs from its target after a change."""
    if gpu.is_cut_off:
        return (
            "it left the fabric after it was partitioned, so check that nvidia-persistenced is "
            "running"
        )
    return f"it has {gpu.current} after the change"
