"""Describes the status: as one line for systemd, and as the JSON of `gpunode status --json`."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from gpunode import __version__
from gpunode.daemon.control.health_views import describe_verdict
from gpunode.model import Gpu, HoldStatus, Inventory, Problem, Severity, Status, problem_ids
from gpunode.util.text import timestamp


def headline(status: Status) -> str:
    """Returns the status in one line: the healthy devices, and the most severe problem."""
    parts = [
        f"{name}: {resource.healthy_count} of {resource.total} healthy"
        for name, resource in status.snapshot.resources.items()
    ]
    if problems := _warnings_and_faults(status):
        # A rejected config file is always shown, since `systemctl status` is where a user
        # looks after an upgrade.
        shown = [
            problems[0],
            *(problem for problem in problems[1:] if problem.id == problem_ids.CONFIG_REJECTED),
        ]
        more = f" (and {len(problems) - len(shown)} more)" if len(problems) > len(shown) else ""
        parts.append("; ".join(problem.seen for problem in shown) + more)
    elif parts:
        parts.append("kubelet is watching" if status.is_connected else "registering with kubelet")
    line = "; ".join(parts) or "starting"
    return f"[simulated] {line}" if status.snapshot.simulated else line


def describe_status(status: Status) -> dict[str, Any]:
    """Returns the JSON of `gpunode status --json`."""
    snapshot, problems = status.snapshot, status.problems
    maintenance = snapshot.maintenance
    resource_names = {
        device.id: name
        for name, resource in snapshot.resources.items()
        for device in resource.devices
    }
    pods = {
        hardware_id: sorted({allocation.pod for allocation in allocations})
        for hardware_id, allocations in status.allocations_by_hardware_id().items()
    }
    return {
        "version": __version__,
        "state": _state(status),
        "summary": headline(status),
        "simulated": snapshot.simulated,
        "shadow": snapshot.is_shadow,
        "rivals": status.conflicts,
        "drivers": [_describe_driver(inventory) for inventory in snapshot.inventories],
        "gpus": [
            _describe_gpu(inventory, gpu, resource_names, pods)
            for inventory in snapshot.inventories
            for gpu in inventory.gpus
        ],
        "resources": [
            {
                "name": name,
                "vendor": resource.inventory.vendor,
                "total": resource.total,
                "healthy": resource.healthy_count,
                "leaving": sum(len(device.leaving_ids) for device in resource.devices),
                "sharing": sorted(
                    {device.config.sharing for device in resource.devices if device.config}
                ),
                "reply": snapshot.injections[resource.inventory.vendor].mode,
                "kubelet_connected": name in status.connected_resources,
                "node_allocatable": (status.node.allocatable or {}).get(name),
            }
            for name, resource in snapshot.resources.items()
        ],
        "admission_hold": _describe_hold(status.hold),
        "profile": snapshot.profile,
        "cdi": {"usable": status.cdi_obstacle is None, "obstacle": status.cdi_obstacle},
        "node": {
            "enabled": status.node.is_enabled,
            "name": status.node.name,
            "labels_published": status.node.labels_published,
            "label_file": snapshot.label_file,
        },
        "metrics": {
            "address": status.exporter.address,
            "tls": status.exporter.uses_tls,
            "refused": [
                {
                    "address": client.address,
                    "requests": client.requests,
                    "last": timestamp(client.last_at),
                }
                for client in status.refused_clients
            ],
        },
        "maintenance": maintenance
        and {"reason": maintenance.reason, "until": timestamp(maintenance.until)},
        "problems": [problem.as_json() for problem in problems],
    }


def _warnings_and_faults(status: Status) -> list[Problem]:
    return [problem for problem in status.problems if problem.severity is not Severity.NOTE]


def _state(status: Status) -> str:
    if problems := _warnings_and_faults(status):
        return problems[0].severity.value
    return "ok" if status.is_connected else "starting"


def _describe_hold(hold: HoldStatus) -> dict[str, Any]:
    return {
        "protected": hold.file is not None,
        "file": hold.file,
        "reason": hold.reason,
        "active": hold.is_active,
        "holding": hold.is_holding,
        "last_seconds": hold.last_seconds and round(hold.last_seconds, 3),
        "last_outcome": hold.last_outcome,
    }


def _describe_driver(inventory: Inventory) -> dict[str, Any]:
    return {
        "vendor": inventory.vendor,
        **asdict(inventory.driver),
        "problems": [problem.as_json() for problem in inventory.problems],
    }


def _describe_gpu(
    inventory: Inventory, gpu: Gpu, resource_names: Mapping[str, str], pods: Mapping[str, list[str]]
) -> dict[str, Any]:
    return {
        "id": gpu.id,
        "index": gpu.index,
        "vendor": inventory.vendor,
        "resource": resource_names.get(gpu.id),
        "pods": pods.get(gpu.id, []),
        "slices": [
            {
                "id": partition.id,
                "index": partition.index,
                "instance": partition.instance,
                "profile": partition.profile,
                "resource": resource_names.get(partition.id),
                "pods": pods.get(partition.id, []),
                "fault": fault.id if (fault := gpu.fault_of(partition.instance)) else None,
            }
            for partition in gpu.topology.slices
        ],
        "product": gpu.product,
        "serial": gpu.serial,
        "pci_address": gpu.pci_address,
        "numa_node": gpu.numa_node,
        "device_nodes": gpu.device_nodes,
        "memory_bytes": gpu.memory_bytes,
        **asdict(gpu.readings),
        "healthy": gpu.healthy,
        "fault": gpu.fault.id if gpu.fault else None,
        "verdicts": [describe_verdict(verdict) for verdict in gpu.verdicts],
    }
