"""Builds the agent's report for `gpunode diff`. It queries kubelet, never the other plugin."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from gpunode.config.profile import ConfigProfile
from gpunode.migration import devices
from gpunode.migration.adoption import adopt
from gpunode.migration.responses import checkpointed_responses
from gpunode.model import Allocation, DriverState, InjectionSpec, Snapshot
from gpunode.resources.injection import cdi
from gpunode.resources.mps import with_sharing_edits
from gpunode.resources.pools import plan_devices
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.vendors.interface import Vendor

NO_HOOKS = (
    "new pods of {} would get their devices in the direct mode, which runs no hooks, so some "
    "images would load the wrong driver libraries. Run `gpunode doctor` to see which images, and "
    "how to turn CDI on."
)


@dataclass(frozen=True)
class KubeletView:
    """What kubelet has from the device plugins that run now."""

    advertised: devices.IdsByResource
    allocations: Sequence[Allocation]
    # The Node's capacity, which is empty if the Node cannot be read.
    capacity: Mapping[str, int]


def preview(
    root: Root,
    snapshot: Snapshot,
    vendors: Sequence[Vendor],
    profile: ConfigProfile,
    view: KubeletView,
) -> dict[str, Any]:
    """Returns how the device IDs and Allocate responses would change, and what would break."""
    if not snapshot.is_complete or not snapshot.is_authoritative:
        raise GpunodeError("the agent cannot read the GPUs at the moment: see `gpunode status`")
    all_allocated: dict[str, set[str]] = {}
    for allocation in view.allocations:
        all_allocated.setdefault(allocation.resource, set()).update(allocation.device_ids)
    advertised = devices.only_gpu_resources(snapshot, view.advertised)
    allocated = devices.only_gpu_resources(snapshot, all_allocated)
    planned, _ = plan_devices(snapshot, profile, vendors)
    comparisons = list(devices.compare(snapshot, planned, advertised, allocated, view.capacity))
    mismatches = [obstacle for comparison in comparisons for obstacle in comparison.obstacles()]

    responses = checkpointed_responses(
        allocation for allocation in view.allocations if allocation.resource in allocated
    )
    cdi_names: set[str] = set()
    vendors_with_hooks = set()
    for spec, indexes in _injection_specs(snapshot, vendors, profile):
        cdi_names.update(cdi.device_names(root, spec, indexes))
        if spec.hooks:
            vendors_with_hooks.add(spec.vendor)
    mps_controls = {vendor.name: vendor.mps for vendor in vendors}
    examples = {}
    for response in responses:
        if resource := snapshot.resources.get(response.resource):
            vendor = resource.inventory.vendor
            wanted = tuple(
                with_sharing_edits(device, mps_controls[vendor])
                for device in planned
                if device.config and device.config.resource == resource.name
            )
            injection = snapshot.injections[vendor]
            examples[resource.name] = response.compare(replace(resource, devices=wanted), injection)
    theirs = {
        name: {*advertised.get(name, ()), *allocated.get(name, ())}
        for name in {*advertised, *allocated}
    }
    is_complete = not any(
        comparison.unnamed for comparison in comparisons if comparison.name in advertised
    )
    return {
        "advertised": {name: len(ids) for name, ids in advertised.items()},
        "resources": [asdict(comparison) for comparison in comparisons],
        "replies": {name: example for name, example in examples.items() if example},
        "obstacles": [
            *mismatches,
            *devices.capacity_obstacles(snapshot, advertised, view.capacity),
            *(obstacle for response in responses for obstacle in response.obstacles(cdi_names)),
        ],
        "warnings": [
            NO_HOOKS.format(name)
            for name, resource in snapshot.resources.items()
            if resource.inventory.vendor in vendors_with_hooks
            and snapshot.injections[resource.inventory.vendor].mode == "direct"
        ],
        "fits": not mismatches,
        # Without the old plugin, only the pods' IDs are known, and those are too few to adopt.
        "adoption": adopt(snapshot, vendors, theirs, is_complete)
        if mismatches and advertised
        else None,
    }


def _injection_specs(
    snapshot: Snapshot, vendors: Sequence[Vendor], profile: ConfigProfile
) -> Iterator[tuple[InjectionSpec, dict[str, str]]]:
    """Yields the injection spec of each vendor whose driver is ready, with its devices' indexes."""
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
            yield spec, indexes
