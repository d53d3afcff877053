"""Every GPU and slice, as NVIDIA's plugin would offer it under a MIG strategy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpunode.config.profile import InjectionConfig, Profile
from gpunode.model import (
    Device,
    Gpu,
    InjectionSpec,
    Inventory,
    Partition,
    Problem,
    ResourceConfig,
    Severity,
    problem_ids,
)
from gpunode.util.root import Root
from gpunode.util.text import listed
from gpunode.vendors.nvidia.container_edits import find_injection_spec
from gpunode.vendors.nvidia.strategies import plugin_injection

MIG_PREFIX = "nvidia.com/mig-"


def default_devices(inventory: Inventory, strategy: str) -> list[Device]:
    """Those that the strategy leaves out are there too, since a pod may still hold them."""
    return [device for gpu in inventory.gpus for device in _of_gpu(gpu, inventory, strategy)]


def examine_partitions(
    inventory: Inventory, devices: Sequence[Device], strategy: str
) -> tuple[list[Device], list[Problem]]:
    """Withdraws what the strategy cannot serve truthfully. Pools have had their say by now."""
    offered = {device.id for device in devices if device.config}
    divided = [gpu for gpu in inventory.gpus if gpu.topology.is_partitioned]
    faults: dict[str, Problem] = {}
    problems = []
    for gpu in divided:
        if not gpu.topology.slices:
            problems.append(faults.setdefault(gpu.id, _empty(gpu)))
        elif gpu.id in offered:
            problems.append(_served_whole(gpu))

    if strategy == "single":
        profiles = {each.id: each.profile for gpu in divided for each in gpu.topology.slices}
        stock = [
            device
            for device in devices
            if device.config and device.config.resource == device.default_resource
        ]
        if (
            len(
                kinds := {
                    profiles.get(device.id, "whole GPUs") for device in stock if not device.fault
                }
            )
            > 1
        ):
            problems.append(unlike := _unlike(inventory.resource, kinds))
            faults |= {device.id: unlike for device in stock}
    return [replace(u, fault=u.fault or faults.get(u.id)) for u in devices], problems


def _of_gpu(gpu: Gpu, inventory: Inventory, strategy: str) -> Iterator[Device]:
    is_sliced = gpu.topology.is_partitioned and strategy != "none"
    name = inventory.resource
    whole = Device(gpu.id, gpu.id, str(gpu.index), name, numa_node=gpu.numa_node)
    config = None if is_sliced else ResourceConfig(name)
    yield replace(whole, config=config, device_nodes=gpu.device_nodes, fault=gpu.fault)
    for part in gpu.topology.slices:
        if strategy == "mixed":
            name = MIG_PREFIX + part.profile.replace("+", ".")
        is_reachable = gpu.device_nodes and part.device_nodes
        yield replace(
            whole,
            id=part.id,
            index=f"{gpu.index}:{part.index}",
            default_resource=name,
            config=ResourceConfig(name) if is_sliced else None,
            device_nodes=(*gpu.device_nodes, *part.device_nodes) if is_reachable else (),
            fault=gpu.fault_of(part.instance) or (None if is_reachable else _nodeless(gpu, part)),
        )


def _nodeless(gpu: Gpu, part: Partition) -> Problem:
    seen = f"the device nodes of slice {gpu.index}:{part.index} are missing"
    fix = "gpunode has asked for them. If they do not appear, run `gpunode prepare` to see why."
    return Problem(problem_ids.DEVICES_MISSING, Severity.FAULT, seen, fix)


def _empty(gpu: Gpu) -> Problem:
    seen = f"GPU {gpu.index} has MIG on and no slices, so it can run no job"
    return Problem(problem_ids.MIG_EMPTY, Severity.WARNING, seen, "Create slices, or turn MIG off.")


def _served_whole(gpu: Gpu) -> Problem:
    seen = f"GPU {gpu.index} has MIG on and is offered whole, so a job uses only one slice of it"
    fix = "Set mig_strategy to single or mixed, or turn MIG off."
    return Problem(problem_ids.MIG_OFFERED_WHOLE, Severity.WARNING, seen, fix)


def _unlike(resource: str, kinds: set[str]) -> Problem:
    seen = f"mig_strategy is single, and {resource} would stand for {listed(sorted(kinds))}"
    fix = "Set mig_strategy to mixed, divide all GPUs alike, or give the others a pool."
    return Problem(problem_ids.MIG_UNLIKE, Severity.FAULT, seen, fix)


@dataclass(frozen=True)
class NvidiaDevices:
    """The Devices interface for NVIDIA's GPUs."""

    root: Root

    # NVIDIA's own plugin and GKE's. Sockets named nvidia.com_* belong to network cards.
    plugin_sockets = r"nvidia(-.+|GPU.*)?\.sock"
    plugin_injection = staticmethod(plugin_injection)

    def default_devices(self, inventory: Inventory, profile: Profile) -> Sequence[Device]:
        return default_devices(inventory, profile.mig_strategy)

    def validate(
        self, inventory: Inventory, devices: Sequence[Device], profile: Profile
    ) -> tuple[Sequence[Device], Sequence[Problem]]:
        return examine_partitions(inventory, devices, profile.mig_strategy)

    def injection_config(self, profile: Profile) -> InjectionConfig:
        return profile.injection

    def injection_spec(self, inventory: Inventory, config: InjectionConfig) -> InjectionSpec:
        return find_injection_spec(self.root, inventory, config)
