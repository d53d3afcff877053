"""The ResourceBuilder, which adds the resources and labels to each snapshot."""

import logging
from collections.abc import Awaitable, Callable, Sequence, Set
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpunode.config.profile import ConfigProfile
from gpunode.config.settings import Config
from gpunode.health.snapshot import withdraw_together
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import (
    AllocationView,
    Certainty,
    Device,
    Inventory,
    Problem,
    Resource,
    Severity,
    Snapshot,
    Status,
    problem_ids,
)
from gpunode.resources.injection.cdi_watch import CdiWatch
from gpunode.resources.injection.preparer import DevicePreparer
from gpunode.resources.pools import plan_devices
from gpunode.resources.profiles import ProfileSelector
from gpunode.resources.readmission import Readmissions
from gpunode.resources.store import ResourceStore
from gpunode.resources.transitions import Transition, plan_transition
from gpunode.resources.vendor_resources import ResourceGrouper
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.labels import is_valid_label
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.watchable import Watchable
from gpunode.vendors.interface import LabelContext, Vendor

log = logging.getLogger(__name__)

SHADOW = Problem(
    problem_ids.AGENT_SHADOW,
    Severity.WARNING,
    "gpunode is in shadow mode, so it advertises no GPUs, sets no labels and exports no metrics",
    "Preview the migration with `gpunode diff`, and run playbooks/migrate.yml to carry it out.",
)


class ResourceBuilder:
    """Turns the GPUs and their health into the resources and labels that consumers publish.

    It calls `rebuild` whenever an input other than health has changed, such as the allocations.
    """

    def __init__(
        self,
        root: Root,
        vendors: Sequence[Vendor],
        state_file: Path,
        configs: Watchable[Config],
        allocations: AllocationTracker,
        rebuild: Callable[[], None],
        statuses: StatusStore,
        clock: Clock,
    ) -> None:
        self.cdi = CdiWatch(root, statuses, clock, rebuild)
        self._root = root
        self._vendors = {vendor.name: vendor for vendor in vendors}
        self._configs = configs
        self._allocations = allocations
        self._rebuild = rebuild
        self._statuses = statuses
        self._started_at = clock.wall_time()
        self._store = ResourceStore(state_file, statuses, clock)
        self._profiles = ProfileSelector(configs.value, self._store)
        self._preparers = {
            vendor.name: DevicePreparer(vendor, root, clock, self.cdi) for vendor in vendors
        }
        self._groupers = {
            vendor.name: ResourceGrouper(vendor.mps, clock, self._is_allocated)
            for vendor in vendors
        }
        self._readmissions = Readmissions(root, allocations, clock)
        # The allocations from which the latest snapshot was made.
        self._view: AllocationView | None = None
        self._latest = Snapshot()

    def tasks(self) -> dict[str, Callable[[], Awaitable[None]]]:
        """Returns the builder's background tasks by name."""
        managers = {name: grouper.mps for name, grouper in self._groupers.items() if grouper.mps}
        return {
            "profile watch": self._follow_status,
            "allocation watch": self._follow_allocations,
            "readmission watch": partial(self._readmissions.run, self._rebuild),
            "resource store": self._store.keep_written,
            "CDI watch": self.cdi.run,
            **{f"{name} MPS": partial(mps.run, self._rebuild) for name, mps in managers.items()},
        }

    def build(self, health: Snapshot) -> Snapshot:
        """Returns the snapshot with its resources and labels added.

        It never raises. After a bug here, the devices that were advertised are withdrawn.
        """
        try:
            self._latest = self._build(health)
        except Exception as error:
            seen = f"the resources cannot be computed: {describe(error)}"
            fix = "This is a bug. Report it, and attach the output of `gpunode bundle`."
            problem = Problem(problem_ids.AGENT_PART_FAILED, Severity.FAULT, seen, fix)
            if problem not in self._latest.problems:
                log.exception("computing the resources failed")
            self._latest = replace(
                health,
                resources={
                    name: _withdrawn(resource, problem)
                    for name, resource in self._latest.resources.items()
                },
                injections=self._latest.injections,
                problems=(*health.problems, problem),
            )
        return self._latest

    def _build(self, snapshot: Snapshot) -> Snapshot:
        config, status = self._configs.value, self._statuses.value
        self._view = view = self._allocations.current()
        if view is None:
            return replace(snapshot, is_preparing=True, is_shadow=config.shadow)
        active, unknown_profile = self._profiles.choose(config, status.profile_label)
        profile, vendors = active.profile, [*self._vendors.values()]
        # gpunode is on standby for a vendor while another plugin advertises that vendor's GPUs.
        standby = self._vendors.keys() if config.shadow else self._vendors.keys() & status.conflicts

        # 1. Apply the pools, as if no pod were running.
        wanted, problems = plan_devices(snapshot, profile, vendors)
        if any(device.withdraws_all and device.fault for device in wanted):
            snapshot = withdraw_together(snapshot, "a pool has withdraw_all")
            wanted, problems = plan_devices(snapshot, profile, vendors)
        # 2. Delay each change that conflicts with a running pod.
        transition = self._plan_transition(snapshot, wanted, view, standby)
        # 3. Put the device nodes and CDI specs in place, before kubelet learns of the devices.
        host_problems = self._prepare_host(snapshot, wanted, profile, standby)
        # 4. Group the devices into resources.
        groups = [
            self._groupers[inventory.vendor].group(
                inventory,
                _devices_in(inventory, transition.advertised),
                host_problems[inventory.vendor],
                inventory.vendor in standby,
            )
            for inventory in snapshot.inventories
        ]
        # 5. Keep a restarted kubelet from failing the running pods of Unhealthy devices.
        resources = {resource.name: resource for group in groups for resource in group.resources}
        resources = self._readmissions.mark(resources, view)

        awaited = None if transition.is_done else transition.awaited
        if any(group.awaits_pods for group in groups):
            awaited = view.allocations
        self._allocations.set_awaited(awaited, has_conflict=bool(standby))
        injection_configs = (vendor.devices.injection_config(profile) for vendor in vendors)
        problems += filter(None, map(self.cdi.warning_for, injection_configs))
        problems += transition.problems
        problems += filter(None, [unknown_profile, SHADOW if config.shadow else None])
        problems += [
            device.fault for device in transition.advertised if device.leaving_ids and device.fault
        ]
        problems += [problem for group in groups for problem in group.problems]
        uses_file = profile.labels.output == "file" and not config.shadow
        return replace(
            snapshot,
            inventories=tuple(
                replace(
                    inventory,
                    labels=self._labels(inventory, _devices_in(inventory, wanted), profile),
                )
                for inventory in snapshot.inventories
            ),
            problems=tuple(dict.fromkeys([*snapshot.problems, *problems])),
            resources=resources,
            injections={name: preparer.injection() for name, preparer in self._preparers.items()},
            is_preparing=any(group.is_preparing for group in groups),
            profile=active.name,
            label_file=profile.labels.file if uses_file else None,
            is_shadow=config.shadow,
        )

    def _prepare_host(
        self,
        snapshot: Snapshot,
        devices: Sequence[Device],
        profile: ConfigProfile,
        standby: Set[str],
    ) -> dict[str, list[Problem]]:
        """Writes what containers need to /dev and /run, and returns each vendor's problems.

        This is the only step of a build that changes the host.
        """
        return {
            inventory.vendor: self._preparers[inventory.vendor].prepare(
                inventory,
                _devices_in(inventory, devices),
                self._vendors[inventory.vendor].devices.injection_config(profile),
                inventory.vendor in standby,
                self._is_allocated,
            )
            for inventory in snapshot.inventories
        }

    def _plan_transition(
        self, snapshot: Snapshot, wanted: Sequence[Device], view: AllocationView, standby: Set[str]
    ) -> Transition:
        """Returns what can be advertised now, and stores that for the next build and start."""
        stored = self._store.value
        transition = plan_transition(wanted, stored.devices, view)
        vendors = {
            gpu.id: inventory.vendor for inventory in snapshot.inventories for gpu in inventory.gpus
        }
        # While another plugin advertises a GPU, our config for it is not applied, so what is
        # stored of that GPU stays as it is.
        on_standby = {gpu_id for gpu_id, vendor in vendors.items() if vendor in standby}
        devices = {key: last for key, last in stored.devices.items() if last.gpu_id in on_standby}
        devices |= {
            key: last
            for key, last in transition.remembered.items()
            if last.gpu_id not in on_standby
            and (last.gpu_id in vendors or not snapshot.is_authoritative)
        }
        if devices != stored.devices:
            self._store.set(replace(stored, devices=devices))
        return transition

    def _is_allocated(self, hardware_id: str) -> bool:
        """Returns whether the device is allocated to a pod, or might be."""
        if self._view is None or self._view.certainty is not Certainty.COMPLETE:
            return True
        return any(
            allocation.hardware_ids_among({hardware_id}) for allocation in self._view.allocations
        )

    def _labels(
        self, inventory: Inventory, devices: Sequence[Device], profile: ConfigProfile
    ) -> dict[str, str]:
        machine = self._root.read(profile.labels.machine_type_file)
        started_at = self._started_at if profile.labels.timestamp else None
        context = LabelContext(devices, profile.mig_strategy, machine, started_at)
        labels = self._vendors[inventory.vendor].labeller.labels(inventory, context)
        return {key: value for key, value in labels.items() if is_valid_label(key, value)}

    async def _follow_status(self) -> None:
        while True:
            seen = self._statuses.value
            self._rebuild()
            await self._statuses.until(partial(_affects_resources, seen))

    async def _follow_allocations(self) -> None:
        while True:
            seen = self._allocations.views.value
            if seen is not self._view:
                self._rebuild()
            await self._allocations.views.changed_from(seen)


def _withdrawn(resource: Resource, problem: Problem) -> Resource:
    devices = tuple(replace(device, fault=problem) for device in resource.devices)
    return replace(resource, devices=devices)


def _devices_in(inventory: Inventory, devices: Sequence[Device]) -> list[Device]:
    gpu_ids = {gpu.id for gpu in inventory.gpus}
    return [device for device in devices if device.gpu_id in gpu_ids]


def _affects_resources(before: Status, now: Status) -> bool:
    return (now.profile_label, now.conflicts) != (before.profile_label, before.conflicts)
