"""Completes each snapshot with its resources and labels."""

import logging
from collections.abc import Awaitable, Callable, Sequence, Set
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path

from gpunode.config.profile import Profile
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
from gpunode.resources.plan import plan
from gpunode.resources.profiles import ProfileSelector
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
    "gpunode is in shadow mode, and registers, labels and exports nothing",
    "`gpunode diff` shows what a take-over would change, and playbooks/migrate.yml makes it.",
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
        # The allocations from which the latest snapshot was made.
        self._view: AllocationView | None = None
        self._latest = Snapshot()

    def tasks(self) -> dict[str, Callable[[], Awaitable[None]]]:
        """Returns the builder's background tasks by name."""
        managers = {name: grouper.mps for name, grouper in self._groupers.items() if grouper.mps}
        return {
            "profile watch": self._follow_status,
            "allocation watch": self._follow_allocations,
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
            fix = "Report it, with `gpunode bundle`."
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
        standby = self._vendors.keys() if config.shadow else self._vendors.keys() & status.conflicts

        # 1. Apply the pools, as if no pod were running.
        wanted, problems = plan(snapshot, profile, vendors)
        if any(device.withdraws_all and device.fault for device in wanted):
            snapshot = withdraw_together(snapshot, "a pool has withdraw_all")
            wanted, problems = plan(snapshot, profile, vendors)
        # 2. Hold back each change that conflicts with a running pod.
        transition = self._plan_transition(snapshot, wanted, view, standby)
        # 3. Put the device nodes and CDI specs in place, before kubelet can hear of the devices.
        host_problems = self._prepare_host(snapshot, wanted, profile, standby)
        # 4. Group the devices into resources.
        groups = [
            self._groupers[inventory.vendor].group(
                inventory,
                _of(inventory, transition.offered),
                host_problems[inventory.vendor],
                inventory.vendor in standby,
            )
            for inventory in snapshot.inventories
        ]

        awaited = None if transition.is_done else transition.awaited
        if any(group.awaits_pods for group in groups):
            awaited = view.allocations
        self._allocations.watch(awaited, has_rival=bool(standby))
        injection_configs = (vendor.devices.injection_config(profile) for vendor in vendors)
        problems += filter(None, map(self.cdi.warning_for, injection_configs))
        problems += transition.problems
        problems += filter(None, [unknown_profile, SHADOW if config.shadow else None])
        problems += [d.fault for d in transition.offered if d.draining_ids and d.fault]
        problems += [problem for group in groups for problem in group.problems]
        uses_file = profile.labels.output == "file" and not config.shadow
        return replace(
            snapshot,
            inventories=tuple(
                replace(inventory, labels=self._labels(inventory, _of(inventory, wanted), profile))
                for inventory in snapshot.inventories
            ),
            problems=tuple(dict.fromkeys([*snapshot.problems, *problems])),
            resources={resource.name: resource for group in groups for resource in group.resources},
            injections={name: preparer.injection() for name, preparer in self._preparers.items()},
            is_preparing=any(group.is_preparing for group in groups),
            profile=active.name,
            label_file=profile.labels.file if uses_file else None,
            is_shadow=config.shadow,
        )

    def _prepare_host(
        self, snapshot: Snapshot, devices: Sequence[Device], profile: Profile, standby: Set[str]
    ) -> dict[str, list[Problem]]:
        """Writes what containers need to /dev and /run, and returns each vendor's problems.

        This is the only step of a build that changes the host.
        """
        return {
            inventory.vendor: self._preparers[inventory.vendor].prepare(
                inventory,
                _of(inventory, devices),
                self._vendors[inventory.vendor].devices.injection_config(profile),
                inventory.vendor in standby,
                self._is_allocated,
            )
            for inventory in snapshot.inventories
        }

    def _plan_transition(
        self,
        snapshot: Snapshot,
        wanted: Sequence[Device],
        view: AllocationView,
        standing_by: Set[str],
    ) -> Transition:
        remembered = self._store.value
        handover = plan_transition(wanted, remembered.served, view)
        # While another plugin serves a vendor's GPUs, our terms for them are not in force.
        vendors = {gpu.id: each.vendor for each in snapshot.inventories for gpu in each.gpus}
        unserved = {gpu_id for gpu_id, vendor in vendors.items() if vendor in standing_by}
        served = {key: each for key, each in remembered.served.items() if each.gpu_id in unserved}
        served |= {
            key: each
            for key, each in handover.served.items()
            if each.gpu_id not in unserved
            and (each.gpu_id in vendors or not snapshot.is_authoritative)
        }
        if served != remembered.served:
            self._store.set(replace(remembered, served=served))
        return handover

    def _is_allocated(self, hardware_id: str) -> bool:
        """Returns whether a pod holds the unit, or might."""
        if self._view is None or self._view.certainty is not Certainty.COMPLETE:
            return True
        return any(each.hardware_ids_among({hardware_id}) for each in self._view.allocations)

    def _labels(
        self, inventory: Inventory, devices: Sequence[Device], profile: Profile
    ) -> dict[str, str]:
        machine = self._root.read(profile.labels.machine_type_file)
        started_at = self._started_at if profile.labels.timestamp else None
        given = LabelContext(devices, profile.mig_strategy, machine, started_at)
        labels = self._vendors[inventory.vendor].labeller.labels(inventory, given)
        return {key: value for key, value in labels.items() if is_valid_label(key, value)}

    async def _follow_status(self) -> None:
        while True:
            seen = self._statuses.value
            self._rebuild()
            await self._statuses.until(partial(_concerns_offers, seen))

    async def _follow_allocations(self) -> None:
        while True:
            seen = self._allocations.views.value
            if seen is not self._view:
                self._rebuild()
            await self._allocations.views.changed_from(seen)


def _withdrawn(resource: Resource, problem: Problem) -> Resource:
    devices = tuple(replace(device, fault=problem) for device in resource.devices)
    return replace(resource, devices=devices)


def _of(inventory: Inventory, devices: Sequence[Device]) -> list[Device]:
    gpu_ids = {gpu.id for gpu in inventory.gpus}
    return [device for device in devices if device.gpu_id in gpu_ids]


def _concerns_offers(before: Status, now: Status) -> bool:
    parts = attrgetter("profile_label", "conflicts")
    return bool(parts(now) != parts(before))
