"""What would be offered if no pod held anything."""

from gpunode.config.serving import Serving
from gpunode.model import Problem, Snapshot, Unit
from gpunode.pools.selection import apply_pools
from gpunode.pools.units import examine_partitions, stock_units


def plan(snapshot: Snapshot, serving: Serving) -> tuple[list[Unit], list[Problem]]:
    strategy, inventories = serving.mig_strategy, snapshot.inventories
    stock = [unit for inventory in inventories for unit in stock_units(inventory, strategy)]
    pooled, unmatched = apply_pools(serving.pools, inventories, stock)
    # While the GPUs are out of sight, that a pool matches none says nothing.
    units, problems = [], unmatched if snapshot.conclusive else []
    for inventory in inventories:
        gpu_ids = {gpu.id for gpu in inventory.gpus}
        own = [unit for unit in pooled if unit.gpu_id in gpu_ids]
        own, found = examine_partitions(inventory, own, strategy)
        units += own
        problems += found
    return units, problems
