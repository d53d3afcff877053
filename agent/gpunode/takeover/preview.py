"""The agent's share of `gpunode diff`. It asks kubelet, and never the other plugin."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from gpunode.base.errors import GpunodeError
from gpunode.base.root import Root
from gpunode.config.serving import Serving
from gpunode.hardware.vendor import Vendor
from gpunode.injection import cdi
from gpunode.model import Allocation, DriverState, Snapshot
from gpunode.pools.plan import plan
from gpunode.takeover import devices
from gpunode.takeover.adoption import adopt
from gpunode.takeover.replays import replays_of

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
    root: Root, snapshot: Snapshot, vendors: Sequence[Vendor], serving: Serving, view: KubeletView
) -> dict[str, Any]:
    if not snapshot.complete or not snapshot.conclusive:
        raise GpunodeError("the agent cannot see the GPUs just now: see `gpunode status`")
    booked: dict[str, set[str]] = {}
    for allocation in view.allocations:
        booked.setdefault(allocation.resource, set()).update(allocation.device_ids)
    advertised, held = (devices.of_gpus(snapshot, each) for each in (view.advertised, booked))
    planned, _ = plan(snapshot, serving, vendors)
    comparisons = list(devices.compare(snapshot, planned, advertised, held, view.capacity))
    misfits = [obstacle for each in comparisons for obstacle in each.obstacles()]

    replays = list(replays_of([each for each in view.allocations if each.resource in held]))
    cdi_names = set(_cdi_names(root, snapshot, vendors, serving))
    offers = {
        name: replace(
            offer, units=tuple(u for u in planned if u.terms and u.terms.resource == name)
        )
        for name, offer in snapshot.resources.items()
    }
    examples = {r.resource: r.beside(offers[r.resource]) for r in replays if r.resource in offers}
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
            for name, offer in snapshot.resources.items()
            if (offer.inventory.vendor, offer.reply) == ("nvidia", "direct")
        ],
        "fits": not misfits,
        # With the old plugin gone, the pods' IDs are too few to go by.
        "adoption": adopt(snapshot, vendors, theirs, is_whole) if misfits and advertised else None,
    }


def _cdi_names(
    root: Root, snapshot: Snapshot, vendors: Sequence[Vendor], serving: Serving
) -> Iterator[str]:
    by_name = {vendor.unobserved.vendor: vendor for vendor in vendors}
    for inventory in snapshot.inventories:
        if inventory.driver.state is DriverState.READY:
            vendor = by_name[inventory.vendor]
            indexes = {unit.id: unit.index for unit in vendor.stock_units(inventory, serving)}
            kit = vendor.kit(inventory, vendor.injection(serving))
            yield from cdi.device_names(root, kit, indexes)
