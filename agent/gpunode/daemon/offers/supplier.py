"""One vendor's resources, once the host is ready to serve them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from gpunode.config.serving import InjectionConfig
from gpunode.daemon.offers.mps_keeper import MpsKeeper
from gpunode.daemon.offers.outfitter import Outfitter
from gpunode.hardware.vendor import Vendor
from gpunode.model import (
    MAX_DEVICES,
    DriverState,
    Gpu,
    Inventory,
    Problem,
    Resource,
    Severity,
    Sharing,
    Unit,
)


@dataclass(frozen=True)
class Supply:
    resources: Sequence[Resource]
    problems: Sequence[Problem]
    is_preparing: bool
    # A daemon that is no longer wanted stays for its pods.
    awaits_pods: bool


class Supplier:
    def __init__(
        self, vendor: Vendor, outfitter: Outfitter, mps: MpsKeeper, is_held: Callable[[str], bool]
    ) -> None:
        self.vendor = vendor
        self.mps = mps
        self._outfitter = outfitter
        self._is_held = is_held
        self._listed: set[str] = set()

    def supply(
        self,
        inventory: Inventory,
        every_unit: Sequence[Unit],
        offered: Sequence[Unit],
        config: InjectionConfig,
        stands_by: bool,
    ) -> Supply:
        """While it `stands_by`, the GPUs and the CDI specs are another plugin's."""
        problems = list(
            self._outfitter.prepare(inventory, every_unit, config, stands_by, self._is_held)
        )
        of_all = next((each for each in problems if each.severity is Severity.FAULT), None)
        gpus = {gpu.id: gpu for gpu in inventory.gpus}
        awaits_pods = self._want_daemons(inventory.driver.state, gpus, () if stands_by else offered)

        by_name: dict[str, list[Unit]] = {}
        unready = set()
        for unit in offered:
            assert unit.terms
            obstacle = self._obstacle(unit, gpus[unit.gpu_id])
            problems += [obstacle] if obstacle else []
            fault = unit.fault or of_all or obstacle
            if not fault and not stands_by and _uses_mps(unit) and not self._is_ready(unit):
                unready.add(unit.terms.resource)
            else:
                by_name.setdefault(unit.terms.resource, []).append(replace(unit, fault=fault))

        # A first list must be whole, or kubelet fails the pods that it admits again.
        unready -= self._listed
        inject, reply = self._outfitter.edits_for, self._outfitter.reply
        resources = [
            Resource(name, inventory, tuple(units), inject, reply, self._outfitter.pending)
            for name, units in by_name.items()
            if name not in unready
        ]
        problems += [_too_many(each) for each in resources if each.total > MAX_DEVICES]
        resources = [each for each in resources if each.total <= MAX_DEVICES]
        self._listed = set() if stands_by else {each.name for each in resources}
        return Supply(resources, problems, bool(unready), awaits_pods)

    def _want_daemons(
        self, state: DriverState, gpus: Mapping[str, Gpu], offered: Sequence[Unit]
    ) -> bool:
        """None is ever stopped under a pod. Returns whether one stays for that reason alone."""
        if state is DriverState.STARTING:
            return False
        wanted = {
            unit.gpu_id: None if unit.fault else unit.terms.replicas
            for unit in offered
            if state is not DriverState.PAUSED and unit.terms and _uses_mps(unit)
            if not self.vendor.multiplexer.refusal(gpus[unit.gpu_id], unit.terms.replicas)
        }
        in_use = [each for each in self.mps.started - wanted.keys() if self._is_held(each)]
        self.mps.want(gpus, dict.fromkeys(in_use) | wanted)
        return bool(in_use)

    def _is_ready(self, unit: Unit) -> bool:
        return bool(unit.terms and self.mps.is_checked(unit.gpu_id, unit.terms.replicas))

    def _obstacle(self, unit: Unit, gpu: Gpu) -> Problem | None:
        if unit.terms and _uses_mps(unit):
            if reason := self.vendor.multiplexer.refusal(gpu, unit.terms.replicas):
                seen = f"GPU {gpu.index} is not served: {reason}"
                return Problem("mps.refused", Severity.FAULT, seen, "Change its pool.")
            return None if unit.fault else self.mps.fault(gpu.id)
        if gpu.id in self.mps.started:
            seen = f"GPU {gpu.index} waits for its MPS daemon to end"
            return self.mps.fault(gpu.id) or Problem(
                "mps.stopping", Severity.WARNING, seen, "Wait."
            )
        return None


def _uses_mps(unit: Unit) -> bool:
    return bool(unit.terms and unit.terms.sharing is Sharing.MPS)


def _too_many(resource: Resource) -> Problem:
    seen = f"{resource.name} would have {resource.total} devices, and the limit is {MAX_DEVICES}"
    return Problem("pool.too_large", Severity.FAULT, seen, "Lower its replicas.")
