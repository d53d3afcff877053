"""The settings under which we would advertise just what another plugin does."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from gpunode.config.profile import profile_of
from gpunode.migration.devices import IdsByResource
from gpunode.model import Device, ResourceConfig, Sharing, Snapshot, hardware_id_of
from gpunode.model.resources import REPLICA_MARK
from gpunode.resources.plan import plan
from gpunode.vendors.interface import Vendor

Settings = dict[str, Any]
# The settings that decide the stock names, the defaults first.
NAMINGS: tuple[list[Settings], ...] = (
    [{}, {"mig_strategy": "single"}, {"mig_strategy": "mixed"}],
    [{}, {"amd": {"naming": "mixed"}}],
)


def adopt(
    snapshot: Snapshot, vendors: Sequence[Vendor], theirs: IdsByResource, is_whole: bool
) -> Settings | None:
    """With as few pools as can be. Unless `theirs` `is_whole`, what it lacks may be unhealthy."""
    wanted = dict(_terms(theirs))
    fitting = []
    for choices in product(*NAMINGS):
        settings = {key: value for choice in choices for key, value in choice.items()}
        devices = [
            device for device in plan(snapshot, profile_of(settings), vendors)[0] if device.config
        ]
        if wanted.keys() <= {device.id for device in devices}:
            pools = list(_pools(devices, wanted, is_whole))
            fitting.append(settings | ({"pools": pools} if pools else {}))
    return min(fitting, key=lambda settings: len(settings.get("pools", ())), default=None)


def _terms(theirs: IdsByResource) -> Iterator[tuple[str, ResourceConfig]]:
    for resource, ids in theirs.items():
        counts: dict[str, int] = {}
        for each in ids:
            replica = each.partition(REPLICA_MARK)[2]
            count = int(replica[:9]) + 1 if replica.isdecimal() else 1
            counts[hardware_id_of(each)] = max(count, counts.get(hardware_id_of(each), 1))
        for hardware_id, count in counts.items():
            yield (
                hardware_id,
                ResourceConfig(
                    resource, Sharing.TIME_SLICING if count > 1 else Sharing.NONE, count
                ),
            )


def _pools(
    devices: Sequence[Device], wanted: Mapping[str, ResourceConfig], is_whole: bool
) -> Iterator[Settings]:
    domains = {config.resource.partition("/")[0] for config in wanted.values()}
    groups: dict[str, dict[ResourceConfig | None, list[str]]] = {}
    for device in devices:
        if device.id in wanted or (
            is_whole and device.default_resource.partition("/")[0] in domains
        ):
            own = groups.setdefault(device.default_resource, {})
            own.setdefault(wanted.get(device.id), []).append(device.id)
    for stock_name, own in groups.items():
        for config, ids in own.items():
            # By name where that will do, so that it holds for a replaced card too.
            selector = {"instead_of": stock_name} if len(own) == 1 else {"gpus": ids}
            if config is None:
                yield {**selector, "exclude": True}
            elif config != ResourceConfig(stock_name):
                replicas = {"replicas": config.replicas} if config.replicas > 1 else {}
                yield {**selector, "resource": config.resource, **replicas}
