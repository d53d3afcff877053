"""The status in one line, and as the JSON that `gpunode status --json` prints."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from gpunode import __version__
from gpunode.daemon.control.health_views import describe_verdict
from gpunode.model import Gpu, Inventory, Problem, Severity, Status, problem_ids
from gpunode.util.text import timestamp


def headline(status: Status) -> str:
    parts = [
        f"{resource}: {offer.healthy_count} of {offer.total} healthy"
        for resource, offer in status.snapshot.resources.items()
    ]
    if problems := _troubles(status):
        # `systemctl status` is where an operator looks for a refused file after an upgrade.
        shown = [
            problems[0],
            *(each for each in problems[1:] if each.id == problem_ids.CONFIG_REJECTED),
        ]
        more = f" (and {len(problems) - len(shown)} more)" if len(problems) > len(shown) else ""
        parts.append("; ".join(each.seen for each in shown) + more)
    elif parts:
        parts.append("kubelet is watching" if status.is_watched else "registering with kubelet")
    line = "; ".join(parts) or "starting"
    return f"[simulated] {line}" if status.snapshot.simulated else line


def describe_status(status: Status) -> dict[str, Any]:
    snapshot, problems = status.snapshot, status.problems
    maintenance = snapshot.maintenance
    offers = {
        device.id: name for name, each in snapshot.resources.items() for device in each.devices
    }
    held = status.allocations_by_hardware_id()
    pods = {key: sorted({each.pod for each in allocations}) for key, allocations in held.items()}
    return {
        "version": __version__,
        "state": _state(status),
        "summary": headline(status),
        "simulated": snapshot.simulated,
        "shadow": snapshot.is_shadow,
        "rivals": status.conflicts,
        "drivers": [_describe_driver(inventory) for inventory in snapshot.inventories],
        "gpus": [
            _describe_gpu(each, gpu, offers, pods)
            for each in snapshot.inventories
            for gpu in each.gpus
        ],
        "resources": [
            {
                "name": resource,
                "vendor": offer.inventory.vendor,
                "total": offer.total,
                "healthy": offer.healthy_count,
                "leaving": sum(len(device.draining_ids) for device in offer.devices),
                "sharing": sorted(
                    {device.config.sharing for device in offer.devices if device.config}
                ),
                "reply": snapshot.injections[offer.inventory.vendor].mode,
                "kubelet_connected": resource in status.connected_resources,
                "node_allocatable": (status.node.allocatable or {}).get(resource),
            }
            for resource, offer in snapshot.resources.items()
        ],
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
                    "address": each.address,
                    "requests": each.requests,
                    "last": timestamp(each.last_at),
                }
                for each in status.refused_clients
            ],
        },
        "maintenance": maintenance
        and {"reason": maintenance.reason, "until": timestamp(maintenance.until)},
        "problems": [problem.as_json() for problem in problems],
    }


def _troubles(status: Status) -> list[Problem]:
    return [problem for problem in status.problems if problem.severity is not Severity.NOTE]


def _state(status: Status) -> str:
    if problems := _troubles(status):
        return problems[0].severity.value
    return "ok" if status.is_watched else "starting"


def _describe_driver(inventory: Inventory) -> dict[str, Any]:
    return {
        "vendor": inventory.vendor,
        **asdict(inventory.driver),
        "problems": [problem.as_json() for problem in inventory.problems],
    }


def _describe_gpu(
    inventory: Inventory, gpu: Gpu, offers: Mapping[str, str], pods: Mapping[str, list[str]]
) -> dict[str, Any]:
    return {
        "id": gpu.id,
        "index": gpu.index,
        "vendor": inventory.vendor,
        "resource": offers.get(gpu.id),
        "pods": pods.get(gpu.id, []),
        "slices": [
            {
                "id": each.id,
                "index": each.index,
                "instance": each.instance,
                "profile": each.profile,
                "resource": offers.get(each.id),
                "pods": pods.get(each.id, []),
                "fault": fault.id if (fault := gpu.fault_of(each.instance)) else None,
            }
            for each in gpu.topology.slices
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
