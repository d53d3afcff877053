"""What would be offered if no pod held anything."""

from collections.abc import Sequence

from gpunode.config.profile import Profile
from gpunode.model import Device, Problem, Snapshot, problem_ids
from gpunode.resources.pools import apply_pools
from gpunode.vendors.interface import Vendor


def plan(
    snapshot: Snapshot, profile: Profile, vendors: Sequence[Vendor]
) -> tuple[list[Device], list[Problem]]:
    by_name = {vendor.name: vendor for vendor in vendors}
    stock = [
        u
        for each in snapshot.inventories
        for u in by_name[each.vendor].devices.default_devices(each, profile)
    ]
    domains = {vendor.source.empty_inventory.domain: name for name, vendor in by_name.items()}
    pooled, of_pools = apply_pools(profile.pools, snapshot, stock, domains)
    # While the GPUs are out of sight, that a pool matches none says nothing.
    devices: list[Device] = []
    problems = [
        each
        for each in of_pools
        if snapshot.is_authoritative or each.id != problem_ids.POOL_UNMATCHED
    ]
    for inventory in snapshot.inventories:
        gpu_ids = {gpu.id for gpu in inventory.gpus}
        own = [device for device in pooled if device.gpu_id in gpu_ids]
        vetted, found = by_name[inventory.vendor].devices.validate(inventory, own, profile)
        devices += vetted
        problems += found
    return devices, problems
