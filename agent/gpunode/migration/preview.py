"""The agent's share of `gpunode diff`. It asks kubelet, and never the other plugin."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from gpunode.config.profile import Profile
from gpunode.migration import devices
from gpunode.migration.adoption import adopt
from gpunode.migration.responses import checkpointed_responses
from gpunode.model import Allocation, DriverState, Snapshot
from gpunode.resources.injection import cdi
from gpunode.resources.mps import with_sharing_edits
from gpunode.resources.plan import plan
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.vendors.interface import Vendor

NO_HOOKS = (
    "new pods of {} would get the direct reply, which runs no hook, so some images would load "
    "the wrong libcuda. `gpunode doctor` says which, and how to turn CDI on."
)


@dataclass(frozen=True)
class KubeletView:
    advertised: devices.IdsByResource
    allocations: Sequence[Allocation]
    # The Node's. Empty if it cannot be read.
    capacity: Mapping[str, int]


def preview(
    root: Root, snapshot: Snapshot, vendors: Sequence[Vendor], profile: Profile, view: KubeletView
) -> dict[str, Any]:
    if not snapshot.complete or not snapshot.is_authoritative:
        raise GpunodeError("the agent cannot see the GPUs just now: see `gpunode status`")
    booked: dict[str, set[str]] = {}
    for allocation in view.allocations:
        booked.setdefault(allocation.resource, set()).update(allocation.device_ids)
    advertised, held = (devices.of_gpus(snapshot, each) for each in (view.advertised, booked))
    planned, _ = plan(snapshot, profile, vendors)
    comparisons = list(devices.compare(snapshot, planned, advertised, held, view.capacity))
    misfits = [obstacle for each in comparisons for obstacle in each.obstacles()]

    replays = list(
        checkpointed_responses([each for each in view.allocations if each.resource in held])
    )
    cdi_names = set(_cdi_names(root, snapshot, vendors, profile))
    controls = {vendor.name: vendor.mps for vendor in vendors}
    examples = {}
    for response in replays:
        if resource := snapshot.resources.get(response.resource):
            vendor = resource.inventory.vendor
            own = (d for d in planned if d.config and d.config.resource == resource.name)
            wanted = tuple(with_sharing_edits(device, controls[vendor]) for device in own)
            injection = snapshot.injections[vendor]
            examples[resource.name] = response.beside(replace(resource, devices=wanted), injection)
    theirs = {
        name: {*advertised.get(name, ()), *held.get(name, ())} for name in {*advertised, *held}
    }
    is_whole = not any(each.unnamed for each in comparisons if each.name in advertised)
    return {
        "advertised": {name: len(ids) for name, ids in advertised.items()},
        "resources": [asdict(each) for each in comparisons],
        "replies": {name: each for name, each in examples.items() if each},
        "obstacles": [*misfits, *devices.unexplained(snapshot, advertised, view.capacity)]
        + [obstacle for r in replays for obstacle in r.obstacles(cdi_names)],
        "warnings": [
            NO_HOOKS.format(name)
            for name, resource in snapshot.resources.items()
            if resource.inventory.vendor == "nvidia"
            and snapshot.injections["nvidia"].mode == "direct"
        ],
        "fits": not misfits,
        # With the old plugin gone, the pods' IDs are too few to go by.
        "adoption": adopt(snapshot, vendors, theirs, is_whole) if misfits and advertised else None,
    }


def _cdi_names(
    root: Root, snapshot: Snapshot, vendors: Sequence[Vendor], profile: Profile
) -> Iterator[str]:
    by_name = {vendor.name: vendor for vendor in vendors}
    for inventory in snapshot.inventories:
        if inventory.driver.state is DriverState.READY:
            vendor = by_name[inventory.vendor]
            indexes = {
                device.id: device.index
                for device in vendor.devices.default_devices(inventory, profile)
            }
            spec = vendor.devices.injection_spec(
                inventory, vendor.devices.injection_config(profile)
            )
            yield from cdi.device_names(root, spec, indexes)
