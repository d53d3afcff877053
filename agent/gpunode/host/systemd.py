"""Queries systemd's units through systemctl, and tells what a daemon-reload would break."""

import os
import re
from collections.abc import Collection

from gpunode.host import programs
from gpunode.host.processes import Process, processes
from gpunode.util.root import Root
from gpunode.util.text import listed


def has_systemd(root: Root) -> bool:
    """Whether systemd is running. It is not in a chroot or container, as when an image is built."""
    return root.exists("/run/systemd/system")


def properties(root: Root, unit: str, *names: str) -> dict[str, str]:
    """Returns these properties of a unit. Empty if the unit does not exist or systemd is off."""
    if not has_systemd(root):
        return {}
    wanted = ",".join(("LoadState", *names))
    output = programs.run(root, "systemctl", "show", f"--property={wanted}", "--", unit).stdout
    values = dict(line.partition("=")[::2] for line in output.splitlines())
    return values if values.get("LoadState") == "loaded" else {}


def is_active(root: Root, unit: str) -> bool:
    return properties(root, unit, "ActiveState").get("ActiveState") == "active"


def exposed_to_reload(root: Root, nodes: Collection[str]) -> str | None:
    """Names a process in each container that would lose one of these device nodes at a reload.

    With systemd cgroups, a daemon-reload resets each container's device rules to those that systemd
    knows. It does not know of a device that a hook added, or of one that had no symlink in
    /dev/char when the container started.
    """
    if not nodes or not has_systemd(root):
        return None
    by_scope: dict[str, Process] = {}
    for process in processes(root):
        for scope in re.findall(r"/([^/\n]+\.scope)(?=/|$)", process.read("cgroup"), re.M)[:1]:
            by_scope.setdefault(scope, process)
    exposed = [process for scope, process in by_scope.items() if _is_exposed(scope, process, nodes)]
    return listed(f"{process.name} (pid {process.pid})" for process in exposed) or None


def _is_exposed(scope: str, process: Process, nodes: Collection[str]) -> bool:
    root = process.root
    inside = {node: root.device_number(f"/proc/{process.pid}/root{node}") for node in nodes}
    numbers = {node: number for node, number in inside.items() if number is not None}
    if not numbers:
        return False
    option = "--property=DevicePolicy,DeviceAllow"
    output = programs.run(root, "systemctl", "show", option, "--", scope).stdout
    if not re.search(r"^DevicePolicy=(strict|closed)", output, re.M):
        return False
    allowed = set(re.findall(r"^DeviceAllow=(\S+) rw", output, re.M))
    return not all(allowed & _systemd_names(node, number) for node, number in numbers.items())


def _systemd_names(node: str, number: int) -> set[str]:
    """Returns every way in which DeviceAllow can name this device."""
    major, minor = os.major(number), os.minor(number)
    return {node, f"/dev/char/{major}:{minor}", f"char-{major}", "char-*"}
