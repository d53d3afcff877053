"""Tells which pod a process belongs to, from its cgroup and kubelet's log directories."""

import contextlib
import re

from gpunode.host.processes import Process, processes
from gpunode.util.root import Root

LOGS = "/var/log/pods"
# The systemd cgroup driver writes a UID's hyphens as underscores. A static pod's UID has none.
POD_CGROUP = re.compile(r"/kubepods[^\n]*?[/-]pod([0-9a-f][0-9a-f_-]{30,34}[0-9a-f])(?:\.slice)?/")


def pod_uid(process: Process) -> str | None:
    match = POD_CGROUP.search(process.read("cgroup") + "/")
    return match[1].replace("_", "-") if match else None


def running_pod_uids(root: Root) -> set[str]:
    """Returns the UIDs of the pods that have a process."""
    return {uid for process in processes(root) if (uid := pod_uid(process))}


def service_of(process: Process) -> str | None:
    """Returns the systemd unit of a process that is not in a pod."""
    units = re.findall(r"/([^/\n]+\.(?:service|scope))(?=/|$)", process.read("cgroup"), re.M)
    return units[-1] if units else None


def names_by_uid(root: Root) -> dict[str, str]:
    """Returns each pod's namespace/name by UID, from the oldest pod to the newest.

    The names come from the log directories, which outlast a pod's processes.
    """
    found = []
    for entry in root.names(LOGS) or ():
        with contextlib.suppress(OSError, ValueError):
            namespace, name, uid = entry.split("_")
            found.append((root.path(f"{LOGS}/{entry}").stat().st_mtime_ns, uid, namespace, name))
    return {uid: f"{namespace}/{name}" for _, uid, namespace, name in sorted(found)}
