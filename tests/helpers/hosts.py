"""Inventories from simulator profiles, with no process between them."""

from dataclasses import replace

from gpunode.config.serving import serving_of
from gpunode.hardware.nvidia import kernel
from gpunode.hardware.nvidia.inventory import build_inventory
from gpunode.hardware.nvidia.report import GpuReport, Report
from gpunode.hardware.nvidia.source import view_kernel
from gpunode.model import Resource, Snapshot
from gpunode.pools.plan import plan
from gpunode.sim.host import SimulatedHost
from gpunode.sim.profile import find_profile, load_profile


def profile(name):
    return load_profile(find_profile(name))


def with_gpu(host_profile, position, **changes):
    gpus = list(host_profile.gpus)
    parts = {name: replace(getattr(gpus[position], name), **new) for name, new in changes.items()}
    gpus[position] = replace(gpus[position], **parts)
    return replace(host_profile, gpus=tuple(gpus))


def fit(directory, host_profile):
    """The prepared host, and its inventory."""
    host_profile = profile(host_profile) if isinstance(host_profile, str) else host_profile
    host = SimulatedHost(directory)
    host.install(host_profile)
    list(host.nvidia.prepare(dry_run=False))
    gpus = tuple(
        GpuReport(index, gpu.identity, gpu.telemetry, structure=gpu.structure)
        for index, gpu in enumerate(host_profile.gpus)
    )
    report = Report(host_profile.driver_version, host_profile.cuda_version, gpus)
    return host, build_inventory(view_kernel(host.root, report.minors), report)


def add_nodes(host, *paths):
    for number, path in enumerate(paths, 1000):
        host.root.path(path).parent.mkdir(parents=True, exist_ok=True)
        host.root.make_device(path, number)
    return tuple(node for node in kernel.SHARED_NODES if host.root.exists(node))


def planned(inventory, **values):
    return plan(Snapshot((inventory,)), serving_of(values))


def resource(inventory, name="nvidia.com/gpu", **values):
    units, _ = planned(inventory, **values)
    return Resource(
        name, inventory, tuple(u for u in units if u.terms and u.terms.resource == name)
    )


def offers(units):
    """By resource: each unit's index, with its replicas if it has any."""
    found = {}
    for unit in (each for each in units if each.terms):
        replicas = f"x{unit.terms.replicas}" if unit.terms.replicas > 1 else ""
        found.setdefault(unit.terms.resource.removeprefix("nvidia.com/"), []).append(
            unit.index + replicas
        )
    return {name: " ".join(indexes) for name, indexes in found.items()}
