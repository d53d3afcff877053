"""Completes each snapshot with its resources and labels."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.errors import describe
from gpunode.base.labels import is_valid_label
from gpunode.base.latest import Latest
from gpunode.config.serving import Serving
from gpunode.config.settings import Config
from gpunode.daemon.machine import Machine
from gpunode.daemon.offers.cdi_watch import CdiWatch
from gpunode.daemon.offers.chooser import Chooser
from gpunode.daemon.offers.memory import Memory
from gpunode.daemon.offers.mps_keeper import MpsKeeper
from gpunode.daemon.offers.outfitter import Outfitter
from gpunode.daemon.offers.supplier import Supplier
from gpunode.hardware.vendor import Circumstances
from gpunode.health.verdicts import withdraw_together
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.model import (
    AllocationView,
    Certainty,
    Inventory,
    Problem,
    Severity,
    Snapshot,
    Status,
    Unit,
)
from gpunode.pools.handover import Handover, hand_over
from gpunode.pools.plan import plan

log = logging.getLogger(__name__)

SHADOW = Problem(
    "agent.shadow",
    Severity.WARNING,
    "gpunode is in shadow mode, and registers, labels and exports nothing",
    "`gpunode diff` shows what a take-over would change, and playbooks/migrate.yml makes it.",
)


class Dispatcher:
    def __init__(
        self,
        machine: Machine,
        configs: Latest[Config],
        allocations: AllocationTracker,
        board: Board,
        clock: Clock,
    ) -> None:
        self._allocations = allocations
        self._root = machine.root
        self._vendors = machine.vendors
        self._configs = configs
        self._board = board
        self._clock = clock
        self._started_at = clock.wall_time()
        self._memory = Memory(machine.offers_file, board, clock)
        self._chooser = Chooser(configs.value, self._memory)
        self._cdi = CdiWatch(machine.root, board, clock)
        self._suppliers = {
            vendor.unobserved.vendor: Supplier(
                vendor,
                Outfitter(vendor, machine.root, clock, self._cdi),
                MpsKeeper(vendor.multiplexer, clock),
                self._is_held,
            )
            for vendor in machine.vendors
        }
        # The allocations from which the latest snapshot was made.
        self._view: AllocationView | None = None
        self._latest = Snapshot()

    def parts(self, republish: Callable[[], None]) -> dict[str, Callable[[], Awaitable[None]]]:
        keepers = self._suppliers.items()
        return {
            "profile switch": partial(self._follow_board, republish),
            "handover": partial(self._follow_pods, republish),
            "list resend": partial(self._follow_resends, republish),
            "offers memory": self._memory.keep_written,
            "CDI watch": self._cdi.run,
            **{f"{name} MPS": partial(each.mps.run, republish) for name, each in keepers},
        }

    def complete(self, judged: Snapshot) -> Snapshot:
        """Never fails: after a bug here, what was offered is withdrawn."""
        try:
            self._latest = self._complete(judged)
        except Exception as error:
            seen = f"the offers cannot be worked out: {describe(error)}"
            fix = "Report it, with `gpunode bundle`."
            problem = Problem("agent.part_failed", Severity.FAULT, seen, fix)
            if problem not in self._latest.problems:
                log.exception("the offers failed")
            resources = {
                name: replace(each, units=tuple(replace(u, fault=problem) for u in each.units))
                for name, each in self._latest.resources.items()
            }
            problems = (*judged.problems, problem)
            self._latest = replace(judged, resources=resources, problems=problems)
        return self._latest

    def _complete(self, snapshot: Snapshot) -> Snapshot:
        self._view = view = self._allocations.current()
        if view is None:
            return replace(snapshot, is_preparing=True, is_shadow=self._configs.value.shadow)
        choice, unknown = self._chooser.choose(self._configs.value, self._board.value.profile_label)
        serving, is_shadow = choice.serving, self._configs.value.shadow
        wanted, problems = plan(snapshot, serving, self._vendors)
        if any(unit.withdraws_all and unit.fault for unit in wanted):
            snapshot = withdraw_together(snapshot, "a pool has withdraw_all")
            wanted, problems = plan(snapshot, serving, self._vendors)
        vendors = {inventory.vendor for inventory in snapshot.inventories}
        standing_by = vendors if is_shadow else vendors & self._board.value.rivals.keys()
        handover = self._hand_over(snapshot, wanted, view, standing_by)

        inventories, supplies = [], []
        for inventory in snapshot.inventories:
            own, offered = _of(inventory, wanted), _of(inventory, handover.offered)
            supplier = self._suppliers[inventory.vendor]
            injection = supplier.vendor.injection(serving)
            stands_by = inventory.vendor in standing_by
            supplies.append(supplier.supply(inventory, own, offered, injection, stands_by))
            problems += filter(None, [self._cdi.doubt(injection)])
            inventories.append(replace(inventory, labels=self._labels(inventory, own, serving)))
        awaited = None if handover.is_done else handover.awaited
        if any(supply.awaits_pods for supply in supplies):
            awaited = view.allocations
        self._allocations.watch(awaited, has_rival=bool(standing_by))
        problems += [*handover.problems, *filter(None, [unknown, SHADOW if is_shadow else None])]
        problems += [unit.fault for unit in handover.offered if unit.held and unit.fault]
        problems += [problem for supply in supplies for problem in supply.problems]
        uses_file = serving.labels.output == "file"
        return replace(
            snapshot,
            inventories=tuple(inventories),
            problems=tuple(dict.fromkeys([*snapshot.problems, *problems])),
            resources={each.name: each for supply in supplies for each in supply.resources},
            is_preparing=any(supply.is_preparing for supply in supplies),
            resends=self._allocations.resends.value,
            profile=choice.name,
            label_file=serving.labels.file if uses_file and not is_shadow else None,
            is_shadow=is_shadow,
        )

    def _hand_over(
        self,
        snapshot: Snapshot,
        wanted: Sequence[Unit],
        view: AllocationView,
        standing_by: set[str],
    ) -> Handover:
        remembered = self._memory.value
        handover = hand_over(wanted, remembered.served, view)
        # While another plugin serves a vendor's GPUs, our terms for them are not in force.
        vendors = {gpu.id: each.vendor for each in snapshot.inventories for gpu in each.gpus}
        unserved = {gpu_id for gpu_id, vendor in vendors.items() if vendor in standing_by}
        served = {key: each for key, each in remembered.served.items() if each.gpu_id in unserved}
        served |= {
            key: each
            for key, each in handover.served.items()
            if each.gpu_id not in unserved and (each.gpu_id in vendors or not snapshot.conclusive)
        }
        if served != remembered.served:
            self._memory.set(replace(remembered, served=served))
        return handover

    def _is_held(self, unit_id: str) -> bool:
        """Returns whether a pod holds the unit, or might."""
        if self._view is None or self._view.certainty is not Certainty.COMPLETE:
            return True
        return any(each.units_among({unit_id}) for each in self._view.allocations)

    def _labels(
        self, inventory: Inventory, units: Sequence[Unit], serving: Serving
    ) -> dict[str, str]:
        machine = self._root.read(serving.labels.machine_type_file)
        started_at = self._started_at if serving.labels.timestamp else None
        given = Circumstances(units, serving.mig_strategy, machine, started_at)
        labels = self._suppliers[inventory.vendor].vendor.labels(inventory, given)
        return {key: value for key, value in labels.items() if is_valid_label(key, value)}

    async def _follow_board(self, republish: Callable[[], None]) -> None:
        while True:
            seen = self._board.value
            republish()
            await self._board.until(partial(_concerns_offers, seen))

    async def _follow_pods(self, republish: Callable[[], None]) -> None:
        while True:
            seen = self._allocations.views.value
            if seen is not self._view:
                republish()
            await self._allocations.views.changed_from(seen)

    async def _follow_resends(self, republish: Callable[[], None]) -> None:
        while True:
            await self._allocations.resends.changed_from(self._allocations.resends.value)
            republish()


def _of(inventory: Inventory, units: Sequence[Unit]) -> list[Unit]:
    gpu_ids = {gpu.id for gpu in inventory.gpus}
    return [unit for unit in units if unit.gpu_id in gpu_ids]


def _concerns_offers(before: Status, now: Status) -> bool:
    parts = attrgetter("profile_label", "rivals", "cdi_obstacle")
    return bool(parts(now) != parts(before))
