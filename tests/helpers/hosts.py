"""Builds inventories from simulator profiles, and plans their devices, with no worker process."""

from dataclasses import replace

from gpunode.config.profile import build_profile
from gpunode.model import Resource, Snapshot
from gpunode.resources.pools import plan_devices
from gpunode.sim.host import SimulatedHost
from gpunode.sim.profile import find_profile, load_profile
from gpunode.util.root import Root
from gpunode.vendors.amd import kernel as amd_kernel
from gpunode.vendors.amd.inventory import build_inventory as build_amd_inventory
from gpunode.vendors.amd.worker import SysfsReader
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.inventory import build_inventory
from gpunode.vendors.nvidia.nvml.report import GpuReport, Meters, MigDevice, NvmlReport
from gpunode.vendors.nvidia.source import read_kernel_view
from gpunode.vendors.registry import real_vendors


def profile(name):
    return load_profile(find_profile(name))


def with_gpu(host_profile, position, **changes):
    """Returns the simulator profile with changes to the parts of one of its GPUs."""
    gpus = list(host_profile.gpus)
    parts = {name: replace(getattr(gpus[position], name), **new) for name, new in changes.items()}
    gpus[position] = replace(gpus[position], **parts)
    return replace(host_profile, gpus=tuple(gpus))


def partitioned_h100s():
    """Returns a simulator profile of eight GPUs with seven MIG devices each."""

    def partitioned(gpu):
        uuid = gpu.identity.uuid.replace("GPU", "MIG")[:-1]
        devices = tuple(MigDevice(f"{uuid}{n}", n, 7 + n, 1, 1, 9984) for n in range(7))
        numbers = {k: v for k, v in gpu.meters.numbers.items() if not k.startswith("gpm_")}
        profiling = {k: v for k, v in gpu.meters.numbers.items() if k.startswith("gpm_")}
        instances = {str(7 + n): profiling | {"gpm_graphics_percent": 10 * n} for n in range(7)}
        return replace(
            gpu,
            structure=replace(gpu.structure, mig_mode=True, mig_devices=devices),
            telemetry=replace(gpu.telemetry, gpu_utilization_percent=None),
            meters=Meters(numbers, gpu.meters.texts, instances),
        )

    whole = profile("h100x8")
    return replace(whole, gpus=tuple(map(partitioned, whole.gpus)))


def install_host(directory, host_profile):
    """Installs a simulator profile in the directory, and returns the host and its inventory."""
    host_profile = profile(host_profile) if isinstance(host_profile, str) else host_profile
    host = SimulatedHost(directory)
    host.install(host_profile)
    if not host_profile.gpus:
        return host, amd_inventory(host.root)
    list(host.nvidia.admin.prepare(dry_run=False))
    gpus = tuple(
        GpuReport(index, gpu.identity, gpu.telemetry, structure=gpu.structure, meters=gpu.meters)
        for index, gpu in enumerate(host_profile.gpus)
    )
    report = NvmlReport(host_profile.driver_version, host_profile.cuda_version, gpus)
    return host, build_inventory(read_kernel_view(host.root, report.minors), report)


def amd_inventory(root):
    devices = amd_kernel.find_gpus(root)
    report = SysfsReader(root).report(
        [device.address for device in devices if device.driver == "amdgpu"]
    )
    indexes = {device.address: index for index, device in enumerate(devices)}
    return build_amd_inventory(devices, report, amd_kernel.existing_nodes(root), indexes)


def add_nodes(host, *paths):
    """Creates these device nodes, and returns the shared nodes that the host then has."""
    for number, path in enumerate(paths, 1000):
        host.root.path(path).parent.mkdir(parents=True, exist_ok=True)
        host.root.make_device(path, number)
    return tuple(node for node in kernel.SHARED_NODES if host.root.exists(node))


def plan_for(config_profile, *inventories):
    return plan_devices(Snapshot(inventories), config_profile, real_vendors(Root()))


def plan_with(inventory, **values):
    """Returns the devices and problems that a config profile of these settings gives."""
    return plan_for(build_profile(values), inventory)


def resource(inventory, name="nvidia.com/gpu", **values):
    devices, _ = plan_with(inventory, **values)
    return Resource(
        name,
        inventory,
        tuple(device for device in devices if device.config and device.config.resource == name),
    )


def indexes_by_resource(devices):
    """Returns, by resource, the indexes of its devices, each with any number of replicas."""
    found = {}
    for device in (device for device in devices if device.config):
        replicas = f"x{device.config.replicas}" if device.config.replicas > 1 else ""
        found.setdefault(device.config.resource.removeprefix("nvidia.com/"), []).append(
            device.index + replicas
        )
    return {name: " ".join(indexes) for name, indexes in found.items()}
