"""Lists GPUs and MIG devices as NVIDIA's device plugin does under each MIG strategy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpunode.config.profile import ConfigProfile, InjectionConfig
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


@dataclass(frozen=True)
class NvidiaDevices:
    """The Devices interface for NVIDIA's GPUs."""

    root: Root

    # This matches NVIDIA's own plugin and GKE's. Sockets named nvidia.com_* are for network cards.
    plugin_sockets = r"nvidia(-.+|GPU.*)?\.sock"
    naming_settings = ({"mig_strategy": "single"}, {"mig_strategy": "mixed"})
    plugin_injection = staticmethod(plugin_injection)

    def default_devices(self, inventory: Inventory, profile: ConfigProfile) -> Sequence[Device]:
        """Returns every GPU and MIG device.

        Those that the MIG strategy does not advertise have no resource config. They are included
        because they may still be allocated to a pod.
        """
        return [
            device
            for gpu in inventory.gpus
            for device in _devices_of(gpu, inventory.resource, profile.mig_strategy)
        ]

    def validate(
        self, inventory: Inventory, devices: Sequence[Device], profile: ConfigProfile
    ) -> tuple[Sequence[Device], Sequence[Problem]]:
        """Withdraws the devices that the MIG strategy and the pools would misrepresent."""
        advertised = {device.id for device in devices if device.config}
        mig_gpus = [gpu for gpu in inventory.gpus if gpu.topology.is_partitioned]
        faults: dict[str, Problem] = {}
        problems = []
        for gpu in mig_gpus:
            if not gpu.topology.slices:
                problems.append(faults.setdefault(gpu.id, _no_mig_devices(gpu)))
            elif gpu.id in advertised:
                problems.append(_advertised_whole(gpu))

        if profile.mig_strategy == "single":
            mig_profiles = {mig.id: mig.profile for gpu in mig_gpus for mig in gpu.topology.slices}
            not_renamed = [
                device
                for device in devices
                if device.config and device.config.resource == device.default_resource
            ]
            healthy = (device for device in not_renamed if not device.fault)
            kinds = {mig_profiles.get(device.id, "whole GPUs") for device in healthy}
            if len(kinds) > 1:
                problems.append(problem := _kinds_differ(inventory.resource, kinds))
                faults |= {device.id: problem for device in not_renamed}
        checked = [
            replace(device, fault=device.fault or faults.get(device.id)) for device in devices
        ]
        return checked, problems

    def injection_config(self, profile: ConfigProfile) -> InjectionConfig:
        return profile.injection

    def injection_spec(self, inventory: Inventory, config: InjectionConfig) -> InjectionSpec:
        return find_injection_spec(self.root, inventory, config)


def _devices_of(gpu: Gpu, resource: str, strategy: str) -> Iterator[Device]:
    """Yields the whole GPU, then each of its MIG devices."""
    advertises_mig = gpu.topology.is_partitioned and strategy != "none"
    whole = Device(gpu.id, gpu.id, str(gpu.index), resource, numa_node=gpu.numa_node)
    config = None if advertises_mig else ResourceConfig(resource)
    yield replace(whole, config=config, device_nodes=gpu.device_nodes, fault=gpu.fault)
    for partition in gpu.topology.slices:
        if strategy == "mixed":
            resource = MIG_PREFIX + partition.profile.replace("+", ".")
        has_nodes = gpu.device_nodes and partition.device_nodes
        node_fault = None if has_nodes else _nodes_missing(gpu, partition)
        yield replace(
            whole,
            id=partition.id,
            index=f"{gpu.index}:{partition.index}",
            default_resource=resource,
            config=ResourceConfig(resource) if advertises_mig else None,
            device_nodes=(*gpu.device_nodes, *partition.device_nodes) if has_nodes else (),
            fault=gpu.fault_of(partition.instance) or node_fault,
        )


def _nodes_missing(gpu: Gpu, partition: Partition) -> Problem:
    seen = f"the device nodes of MIG device {gpu.index}:{partition.index} are missing"
    fix = "The agent is trying to create them. If they do not appear, `gpunode prepare` says why."
    return Problem(problem_ids.DEVICES_MISSING, Severity.FAULT, seen, fix)


def _no_mig_devices(gpu: Gpu) -> Problem:
    seen = f"GPU {gpu.index} has MIG on and no MIG devices, so it can run no job"
    fix = "Create MIG devices, or turn MIG off."
    return Problem(problem_ids.MIG_EMPTY, Severity.WARNING, seen, fix)


def _advertised_whole(gpu: Gpu) -> Problem:
    seen = f"GPU {gpu.index} has MIG on but is advertised whole, so a job uses only one MIG device"
    fix = "Set mig_strategy to single or mixed, or turn MIG off."
    return Problem(problem_ids.MIG_OFFERED_WHOLE, Severity.WARNING, seen, fix)


def _kinds_differ(resource: str, kinds: set[str]) -> Problem:
    seen = f"mig_strategy is single, and {resource} would stand for {listed(sorted(kinds))}"
    fix = "Set mig_strategy to mixed, partition all GPUs alike, or put the other GPUs in a pool."
    return Problem(problem_ids.MIG_UNLIKE, Severity.FAULT, seen, fix)
