"""The filter with which targets.yml lists the hosts for Prometheus."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ansible.module_utils.parsing.convert_bool import boolean

DOCUMENTATION = """
name: gpunode_prometheus_targets
short_description: List hosts as targets for Prometheus's file discovery
description: Returns a target group for each host whose gpunode_agent_config leaves the metrics on.
author: gpunode maintainers
positional: hostvars
options:
  _input: {description: The hosts' names in the inventory., type: list, required: true}
  hostvars: {description: Ansible's variable of that name., type: dict, required: true}
"""

DEFAULT_PORT = 9400
EVERY_INTERFACE = ("", "0.0.0.0", "[::]")


def prometheus_targets(names: Iterable[str], hostvars: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns a target group for each of the hosts that serves metrics, in order of their names."""
    groups = []
    for name in sorted(names):
        metrics = (hostvars[name].get("gpunode_agent_config") or {}).get("metrics") or {}
        if not boolean(metrics.get("enabled", True), strict=False):
            continue
        address, _, port = str(metrics.get("listen", DEFAULT_PORT)).rpartition(":")
        if address in EVERY_INTERFACE:
            address = str(hostvars[name].get("ansible_host", name))
            address = f"[{address}]" if ":" in address else address
        labels = {"instance": name, "__scheme__": "https" if metrics.get("tls") else "http"}
        groups.append({"targets": [f"{address}:{port}"], "labels": labels})
    return groups


class FilterModule:
    """Ansible finds a file's filters through this class."""

    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"gpunode_prometheus_targets": prometheus_targets}
