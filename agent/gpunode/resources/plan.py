"""Plans what to advertise if no pod were running: the vendors' defaults, with the pools applied."""

from collections.abc import Sequence

from gpunode.config.profile import Profile
from gpunode.model import Device, Problem, Snapshot, problem_ids
from gpunode.resources.pools import apply_pools
from gpunode.vendors.interface import Vendor


def plan_devices(
    snapshot: Snapshot, profile: Profile, vendors: Sequence[Vendor]
) -> tuple[list[Device], list[Problem]]:
    """Returns every device with the resource config that the profile gives it, and any problems.

    The plan does not take running pods into account.
    """
    by_name = {vendor.name: vendor for vendor in vendors}
    defaults = [
        device
        for inventory in snapshot.inventories
        for device in by_name[inventory.vendor].devices.default_devices(inventory, profile)
    ]
    domains = {vendor.source.empty_inventory.domain: name for name, vendor in by_name.items()}
    pooled, pool_problems = apply_pools(profile.pools, snapshot, defaults, domains)
    # While a driver cannot be read, a pool that matches no GPU is no sign of a mistake.
    devices: list[Device] = []
    problems = [
        problem
        for problem in pool_problems
        if snapshot.is_authoritative or problem.id != problem_ids.POOL_UNMATCHED
    ]
    for inventory in snapshot.inventories:
        gpu_ids = {gpu.id for gpu in inventory.gpus}
        of_vendor = [device for device in pooled if device.gpu_id in gpu_ids]
        validated, found = by_name[inventory.vendor].devices.validate(inventory, of_vendor, profile)
        devices += validated
        problems += found
    return devices, problems
