"""The status in one line, and as the JSON that `gpunode status --json` prints."""

from dataclasses import asdict
from typing import Any

from gpunode import __version__
from gpunode.base.text import timestamp
from gpunode.daemon.watch.story import describe_verdict
from gpunode.model import Gpu, Inventory, Status


def headline(status: Status) -> str:
    parts = [
        f"{resource}: {inventory.healthy_count} of {len(inventory.gpus)} healthy"
        for resource, inventory in status.snapshot.resources.items()
    ]
    if problems := status.problems:
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        parts.append(problems[0].seen + more)
    elif parts:
        parts.append("kubelet is watching" if _is_watched(status) else "registering with kubelet")
    line = "; ".join(parts) or "starting"
    return f"[simulated] {line}" if status.snapshot.simulated else line


def describe_status(status: Status) -> dict[str, Any]:
    snapshot, problems = status.snapshot, status.problems
    maintenance = snapshot.maintenance
    return {
        "version": __version__,
        "state": _state(status),
        "summary": headline(status),
        "simulated": snapshot.simulated,
        "drivers": [_describe_driver(inventory) for inventory in snapshot.inventories],
        "gpus": [_describe_gpu(each, gpu) for each in snapshot.inventories for gpu in each.gpus],
        "resources": [
            {
                "name": resource,
                "total": len(inventory.gpus),
                "healthy": inventory.healthy_count,
                "kubelet_connected": resource in status.connected_resources,
                "node_allocatable": (status.node_allocatable or {}).get(resource),
            }
            for resource, inventory in snapshot.resources.items()
        ],
        "node": {
            "enabled": status.node_enabled,
            "name": status.node_name,
            "labels_published": status.labels_published,
        },
        "metrics": {"address": status.metrics_address},
        "maintenance": maintenance
        and {"reason": maintenance.reason, "until": timestamp(maintenance.until)},
        "problems": [asdict(problem) for problem in problems],
    }


def _state(status: Status) -> str:
    if problems := status.problems:
        return problems[0].severity.value
    return "ok" if _is_watched(status) else "starting"


def _is_watched(status: Status) -> bool:
    snapshot = status.snapshot
    return snapshot.complete and status.connected_resources >= snapshot.resources.keys()


def _describe_driver(inventory: Inventory) -> dict[str, Any]:
    return {
        "vendor": inventory.vendor,
        **asdict(inventory.driver),
        "problems": [asdict(problem) for problem in inventory.problems],
    }


def _describe_gpu(inventory: Inventory, gpu: Gpu) -> dict[str, Any]:
    return {
        "id": gpu.id,
        "index": gpu.index,
        "vendor": inventory.vendor,
        "resource": inventory.resource,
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
