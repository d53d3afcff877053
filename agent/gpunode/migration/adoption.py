"""Finds the settings under which gpunode would advertise exactly what another plugin does."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from gpunode.config.profile import build_profile
from gpunode.migration.devices import IdsByResource
from gpunode.model import Device, ResourceConfig, Sharing, Snapshot, hardware_id_of
from gpunode.model.resources import REPLICA_MARK
from gpunode.resources.pools import plan_devices
from gpunode.vendors.interface import Vendor

Settings = dict[str, Any]


def adopt(
    snapshot: Snapshot, vendors: Sequence[Vendor], theirs: IdsByResource, is_complete: bool
) -> Settings | None:
    """Returns the matching settings that need the fewest pools, or None if none match.

    `is_complete` says that `theirs` lists all of the plugin's devices. Otherwise a device that it
    lacks may only be unhealthy, and so is not excluded.
    """
    wanted = dict(_resource_configs(theirs))
    candidates = []
    # The default settings come first, so that they are chosen if they fit.
    for choices in product(*([{}, *vendor.devices.naming_settings] for vendor in vendors)):
        settings = {key: value for choice in choices for key, value in choice.items()}
        devices = [
            device
            for device in plan_devices(snapshot, build_profile(settings), vendors)[0]
            if device.config
        ]
        if wanted.keys() <= {device.id for device in devices}:
            pools = list(_pools(devices, wanted, is_complete))
            candidates.append(settings | ({"pools": pools} if pools else {}))
    return min(candidates, key=lambda settings: len(settings.get("pools", ())), default=None)


def _resource_configs(theirs: IdsByResource) -> Iterator[tuple[str, ResourceConfig]]:
    """Yields each hardware ID with the resource config that the plugin's device IDs imply."""
    for resource, ids in theirs.items():
        counts: dict[str, int] = {}
        for device_id in ids:
            replica = device_id.partition(REPLICA_MARK)[2]
            count = int(replica[:9]) + 1 if replica.isdecimal() else 1
            counts[hardware_id_of(device_id)] = max(count, counts.get(hardware_id_of(device_id), 1))
        for hardware_id, count in counts.items():
            sharing = Sharing.TIME_SLICING if count > 1 else Sharing.NONE
            yield hardware_id, ResourceConfig(resource, sharing, count)


def _pools(
    devices: Sequence[Device], wanted: Mapping[str, ResourceConfig], is_complete: bool
) -> Iterator[Settings]:
    """Yields the pools that turn the default devices into the wanted ones."""
    domains = {config.resource.partition("/")[0] for config in wanted.values()}
    groups: dict[str, dict[ResourceConfig | None, list[str]]] = {}
    for device in devices:
        if device.id in wanted or (
            is_complete and device.default_resource.partition("/")[0] in domains
        ):
            ids_by_config = groups.setdefault(device.default_resource, {})
            ids_by_config.setdefault(wanted.get(device.id), []).append(device.id)
    for default_name, ids_by_config in groups.items():
        for config, ids in ids_by_config.items():
            # Select by resource name where possible, so that the pool also covers a replaced GPU.
            selector = {"instead_of": default_name} if len(ids_by_config) == 1 else {"gpus": ids}
            if config is None:
                yield {**selector, "exclude": True}
            elif config != ResourceConfig(default_name):
                replicas = {"replicas": config.replicas} if config.replicas > 1 else {}
                yield {**selector, "resource": config.resource, **replicas}
