"""Advertises GPUs and partitions as AMD's device plugin does, with the same device nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpunode.config.profile import ConfigProfile, InjectionConfig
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

# This is not amd.com, which amd-ctk's own spec may use: a runtime drops a CDI name defined twice.
CDI_VENDOR = "k8s.device-plugin.amd.com"


def _all_devices(inventory: Inventory, naming: str) -> list[Device]:
    return [device for gpu in inventory.gpus for device in _of_gpu(gpu, inventory.resource, naming)]


def _of_gpu(gpu: Gpu, resource: str, naming: str) -> Iterator[Device]:
    """Yields a GPU's devices. A partitioned GPU is never advertised whole.

    The first partition has the same ID as its GPU.
    """
    mode = gpu.topology.traits.get(MODE)
    name = f"{resource.partition('/')[0]}/{mode}" if mode and naming == "mixed" else resource
    device = Device(gpu.id, gpu.id, str(gpu.index), name, ResourceConfig(name), gpu.numa_node)
    device = replace(device, fault=gpu.fault, is_named_by_index=False)
    if not gpu.topology.slices:
        yield replace(device, device_nodes=gpu.device_nodes)
    for partition in gpu.topology.slices:
        nodes = partition.device_nodes if gpu.device_nodes else ()
        fault = gpu.fault or (
            None if nodes else problems.nodes_missing([f"those of {partition.id}"])
        )
        index = f"{gpu.index}:{partition.index}"
        yield replace(device, id=partition.id, index=index, device_nodes=nodes, fault=fault)


class AmdDevices:
    """The Devices interface for AMD's GPUs."""

    plugin_sockets = r"amd\.com_(gpu|[a-z]px_nps[0-9])(\.sock)?"
    naming_settings = ({"amd": {"naming": "mixed"}},)

    def default_devices(self, inventory: Inventory, profile: ConfigProfile) -> Sequence[Device]:
        return _all_devices(inventory, profile.amd.naming)

    def validate(
        self, inventory: Inventory, devices: Sequence[Device], profile: ConfigProfile
    ) -> tuple[Sequence[Device], Sequence[Problem]]:
        """Withdraws the default resource's devices if they are partitions of different sizes."""
        modes = {gpu.id: gpu.topology.traits.get(MODE) for gpu in inventory.gpus}
        default = [
            device
            for device in devices
            if device.config and device.config.resource == inventory.resource
        ]
        kinds = {mode for device in default if not device.fault and (mode := modes[device.gpu_id])}
        if len(kinds) < 2:
            return list(devices), []
        seen = f"{inventory.resource} would stand for {listed(sorted(kinds))}"
        fix = "Set amd.naming to mixed, partition all GPUs alike, or put the others in a pool."
        problem = Problem(problem_ids.POOL_UNLIKE_PARTITIONS, Severity.FAULT, seen, fix)
        return [
            replace(device, fault=device.fault or problem) if device in default else device
            for device in devices
        ], [problem]

    def injection_config(self, profile: ConfigProfile) -> InjectionConfig:
        return InjectionConfig((profile.amd.injection,))

    def injection_spec(self, inventory: Inventory, config: InjectionConfig) -> InjectionSpec:
        """Returns the device nodes, which is all that is needed: ROCm comes with the image."""
        nodes = {device.id: device.device_nodes for device in _all_devices(inventory, "single")}
        reachable = {hardware_id: paths for hardware_id, paths in nodes.items() if paths}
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
