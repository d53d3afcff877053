"""GPUs and partitions as AMD's plugin offers them, and what it gives their containers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpunode.config.profile import InjectionConfig, Profile
from gpunode.model import (
    ContainerEdits,
    Device,
    DeviceSpec,
    Gpu,
    Injection,
    InjectionSpec,
    Inventory,
    Problem,
    ResourceConfig,
    Severity,
    problem_ids,
)
from gpunode.util.text import listed
from gpunode.vendors.amd import problems
from gpunode.vendors.amd.inventory import MODE

# Not amd.com, whose names amd-ctk's own spec may hold: a runtime drops a name that is there twice.
CDI_VENDOR = "k8s.device-plugin.amd.com"


def _all_devices(inventory: Inventory, naming: str) -> list[Device]:
    return [device for gpu in inventory.gpus for device in _of_gpu(gpu, inventory.resource, naming)]


def _of_gpu(gpu: Gpu, resource: str, naming: str) -> Iterator[Device]:
    """A divided GPU is never offered whole, and its first partition has its ID."""
    mode = gpu.topology.traits.get(MODE)
    name = f"{resource.partition('/')[0]}/{mode}" if mode and naming == "mixed" else resource
    device = Device(gpu.id, gpu.id, str(gpu.index), name, ResourceConfig(name), gpu.numa_node)
    device = replace(device, fault=gpu.fault, is_named_by_index=False)
    if not gpu.topology.slices:
        yield replace(device, device_nodes=gpu.device_nodes)
    for part in gpu.topology.slices:
        nodes = part.device_nodes if gpu.device_nodes else ()
        fault = gpu.fault or (None if nodes else problems.nodes_missing([f"those of {part.id}"]))
        index = f"{gpu.index}:{part.index}"
        yield replace(device, id=part.id, index=index, device_nodes=nodes, fault=fault)


class AmdDevices:
    """The Devices interface for AMD's GPUs."""

    plugin_sockets = r"amd\.com_(gpu|[a-z]px_nps[0-9])(\.sock)?"

    def default_devices(self, inventory: Inventory, profile: Profile) -> Sequence[Device]:
        return _all_devices(inventory, profile.amd.naming)

    def validate(
        self, inventory: Inventory, devices: Sequence[Device], profile: Profile
    ) -> tuple[Sequence[Device], Sequence[Problem]]:
        modes = {gpu.id: gpu.topology.traits.get(MODE) for gpu in inventory.gpus}
        stock = [
            device
            for device in devices
            if device.config and device.config.resource == inventory.resource
        ]
        kinds = {mode for device in stock if not device.fault and (mode := modes[device.gpu_id])}
        if len(kinds) < 2:
            return list(devices), []
        seen = f"{inventory.resource} would stand for {listed(sorted(kinds))}"
        fix = "Set amd.naming to mixed, divide all GPUs alike, or give the others a pool."
        unlike = Problem(problem_ids.POOL_UNLIKE_PARTITIONS, Severity.FAULT, seen, fix)
        return [replace(u, fault=u.fault or unlike) if u in stock else u for u in devices], [unlike]

    def injection_config(self, profile: Profile) -> InjectionConfig:
        return InjectionConfig((profile.amd.injection,))

    def injection_spec(self, inventory: Inventory, config: InjectionConfig) -> InjectionSpec:
        nodes = {device.id: device.device_nodes for device in _all_devices(inventory, "single")}
        reachable = {hardware_id: own for hardware_id, own in nodes.items() if own}
        return InjectionSpec(
            inventory.vendor, CDI_VENDOR, DeviceSpec(inventory.shared_device_nodes), reachable
        )

    def plugin_injection(
        self, spec: InjectionSpec, config: InjectionConfig, devices: Sequence[Device]
    ) -> Injection:
        by_device = {device.id: _with_nodes(device.device_nodes) for device in devices}
        return Injection("devices", by_device, _with_nodes(spec.common.device_nodes))


def _with_nodes(nodes: Sequence[str]) -> ContainerEdits:
    return ContainerEdits(devices={node: node for node in nodes})
