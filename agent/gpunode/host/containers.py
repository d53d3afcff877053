"""Containers that would lose their GPUs if systemd reloaded its units.

With systemd cgroups, a reload puts each container's device rules back to what systemd knows. It
does not know of a device that a hook added, or one that had no link in /dev/char at the start.
"""

import os
import re
from collections.abc import Collection

from gpunode.host import programs, units
from gpunode.host.processes import Process, processes
from gpunode.util.root import Root
from gpunode.util.text import listed


def exposed_to_reload(root: Root, nodes: Collection[str]) -> str | None:
    """Names a process of each container that has one of these nodes without systemd's leave."""
    if not nodes or not units.has_systemd(root):
        return None
    by_scope: dict[str, Process] = {}
    for process in processes(root):
        for scope in re.findall(r"/([^/\n]+\.scope)(?=/|$)", process.read("cgroup"), re.M)[:1]:
            by_scope.setdefault(scope, process)
    exposed = [each for scope, each in by_scope.items() if _is_exposed(scope, each, nodes)]
    return listed(f"{each.name} (pid {each.pid})" for each in exposed) or None


def _is_exposed(scope: str, process: Process, nodes: Collection[str]) -> bool:
    root = process.root
    inside = {node: root.device_number(f"/proc/{process.pid}/root{node}") for node in nodes}
    numbers = {node: number for node, number in inside.items() if number is not None}
    if not numbers:
        return False
    wanted = "--property=DevicePolicy,DeviceAllow"
    shown = programs.run(root, "systemctl", "show", wanted, "--", scope).stdout
    if not re.search(r"^DevicePolicy=(strict|closed)", shown, re.M):
        return False
    allowed = set(re.findall(r"^DeviceAllow=(\S+) rw", shown, re.M))
    return not all(allowed & _spellings(node, number) for node, number in numbers.items())


def _spellings(node: str, number: int) -> set[str]:
    major, minor = os.major(number), os.minor(number)
    return {node, f"/dev/char/{major}:{minor}", f"char-{major}", "char-*"}
