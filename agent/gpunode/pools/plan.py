"""What would be offered if no pod held anything."""

from collections.abc import Sequence
from typing import Protocol

from gpunode.config.serving import Serving
from gpunode.model import Inventory, Problem, Snapshot, Unit
from gpunode.pools.selection import apply_pools


class Offering(Protocol):
    """The part of a vendor that a plan needs."""

    @property
    def unobserved(self) -> Inventory: ...

    def stock_units(self, inventory: Inventory, serving: Serving) -> Sequence[Unit]: ...

    def vet(
        self, inventory: Inventory, units: Sequence[Unit], serving: Serving
    ) -> tuple[Sequence[Unit], Sequence[Problem]]: ...


def plan(
    snapshot: Snapshot, serving: Serving, vendors: Sequence[Offering]
) -> tuple[list[Unit], list[Problem]]:
    by_name = {vendor.unobserved.vendor: vendor for vendor in vendors}
    stock = [
        u for each in snapshot.inventories for u in by_name[each.vendor].stock_units(each, serving)
    ]
    domains = {vendor.unobserved.domain: name for name, vendor in by_name.items()}
    pooled, of_pools = apply_pools(serving.pools, snapshot, stock, domains)
    # While the GPUs are out of sight, that a pool matches none says nothing.
    units: list[Unit] = []
    problems = [each for each in of_pools if snapshot.conclusive or each.id != "pool.unmatched"]
    for inventory in snapshot.inventories:
        gpu_ids = {gpu.id for gpu in inventory.gpus}
        own = [unit for unit in pooled if unit.gpu_id in gpu_ids]
        vetted, found = by_name[inventory.vendor].vet(inventory, own, serving)
        units += vetted
        problems += found
    return units, problems
