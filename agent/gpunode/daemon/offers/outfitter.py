"""Keeps one vendor's stable paths and CDI specs in place, and makes its containers' replies."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from gpunode.base.clock import Clock
from gpunode.base.errors import describe
from gpunode.base.root import Root
from gpunode.config.serving import InjectionConfig
from gpunode.daemon.offers.cdi_watch import CdiWatch
from gpunode.hardware.vendor import Vendor
from gpunode.injection import cdi, edits, staging
from gpunode.model import (
    MPS_REPLICAS_ANNOTATION,
    DriverState,
    Edits,
    Inventory,
    Kit,
    Problem,
    Severity,
    Sharing,
    Unit,
)

# For changes that no poll shows: a library that is installed, a path that is deleted.
RECHECK_INTERVAL = 4
OWN_REPLIES = {"cdi": edits.through_cdi, "runtime": edits.through_runtime, "direct": edits.directly}


class Outfitter:
    def __init__(self, vendor: Vendor, root: Root, clock: Clock, runtime: CdiWatch) -> None:
        self._vendor = vendor
        self._root = root
        self._clock = clock
        self._runtime = runtime
        self._kit: Kit | None = None
        self._config = InjectionConfig()
        self._has_specs = False
        # Whether each handler program that was asked about is the vendor's usable runtime.
        self._usable_programs: dict[str, bool] = {}
        self._problems: list[Problem] = []
        self._inputs: object = None
        self._checked_at = 0.0

    def prepare(
        self,
        inventory: Inventory,
        units: Sequence[Unit],
        config: InjectionConfig,
        stands_by: bool = False,
        is_held: Callable[[str], bool] = lambda _unit_id: False,
    ) -> list[Problem]:
        """A fault among them means that no container would get a working GPU."""
        if inventory.driver.state is not DriverState.READY:
            return []  # What is in place stays, for the containers that restart meanwhile.
        indexes = {unit.id: unit.index for unit in units}
        nodes = inventory.shared_device_nodes, [unit.device_nodes for unit in units]
        unseen = [unit.id for unit in units if not unit.device_nodes and is_held(unit.id)]
        inputs = config, inventory.driver, indexes, nodes, stands_by, unseen
        if inputs != self._inputs or self._clock.now() - self._checked_at >= RECHECK_INTERVAL:
            self._inputs, self._checked_at, self._config = inputs, self._clock.now(), config
            try:
                self._problems = self._put_in_place(inventory, indexes, stands_by, unseen)
            except OSError as error:
                self._problems = [_failed("the paths that pods use", error, Severity.FAULT)]
        return self._problems

    @property
    def reply(self) -> str:
        """The kind of reply that a container gets now: one of ours, or the strategies' names."""
        if self._config.strategies[0] != "auto":
            return ",".join(dict.fromkeys(self._config.strategies))
        if self._has_specs and self._runtime.obstacle is None:
            return "cdi"
        return "runtime" if self._is_vendor_runtime_the_default() else "direct"

    def pending(self) -> Awaitable[None] | None:
        """Returns what to wait for before `reply` is right. Kubelet keeps a reply for good."""
        is_unsure = self._config.strategies[0] == "auto" and not self._runtime.is_current
        return self._runtime.until_current() if is_unsure else None

    def edits_for(self, units: Sequence[Unit]) -> Edits:
        assert self._kit, "no unit is healthy before its kit is in place"
        if own_reply := OWN_REPLIES.get(self.reply):
            result = own_reply(self._kit, [unit.id for unit in units])
        else:
            result = self._vendor.stock_edits(self._kit, self._config, units)
        for unit in units:
            if unit.terms and unit.terms.sharing is Sharing.MPS:
                result |= self._vendor.multiplexer.edits(unit, unit.terms.resource)
                result |= Edits(annotations={MPS_REPLICAS_ANNOTATION: str(unit.terms.replicas)})
        return result

    def _is_vendor_runtime_the_default(self) -> bool:
        program = self._runtime.default_program
        if not (program and self._kit and self._kit.runtime):
            return False
        if program not in self._usable_programs:
            self._usable_programs[program] = self._kit.runtime.is_usable(program)
        return self._usable_programs[program]

    def _put_in_place(
        self, inventory: Inventory, indexes: dict[str, str], stands_by: bool, unseen: list[str]
    ) -> list[Problem]:
        """`unseen` has the units that pods hold, and whose nodes the driver does not tell now."""
        kit = self._vendor.kit(inventory, self._config)
        kit = self._kit = replace(
            kit, nodes={**staging.staged_nodes(self._root, kit, unseen), **kit.nodes}
        )
        self._usable_programs = {}
        staging.stage(self._root, kit)
        self._has_specs = False
        try:
            cdi.write_specs(self._root, kit, indexes, only_missing=stands_by)
        except OSError as error:
            severity = Severity.FAULT if self._config.needs_cdi else Severity.WARNING
            return [*kit.problems, _failed("the CDI specs", error, severity)]
        self._has_specs = True
        return list(kit.problems)


def _failed(what: str, error: OSError, severity: Severity) -> Problem:
    seen = f"{what} cannot be put in place: {error.strerror or describe(error)}"
    fix = "Free or mend /run and /dev. gpunode keeps trying."
    return Problem("injection.failed", severity, seen, fix)
