"""Chooses the files at which kubelet can be held, and says why one cannot be used.

Kubelet opens its `resolvConf` just before it admits pods, while plugins can already register. That
is the best place to hold it. It opens its checkpoint just before plugins can register, so a hold
there works only through the timing in `sync_loop`. The checkpoint is always leased as well, in case
kubelet starts with another `resolvConf` than the one that we know of.
"""

import os
import re
from dataclasses import dataclass

from gpunode.deviceplugin.hold.lease import is_same_file
from gpunode.kubelet.discovery import Kubelet
from gpunode.util.root import Root

HOST_RESOLV_CONF = "/etc/resolv.conf"
CAP_LEASE = 28


@dataclass(frozen=True)
class HoldFiles:
    """What can be leased on this host."""

    # Why nothing can be leased. None if the checkpoint can.
    obstacle: str | None = None
    # The host path of kubelet's resolvConf, if it can be leased, and otherwise the reason.
    resolv_conf: str | None = None
    resolv_conf_obstacle: str | None = None


def choose_files(root: Root, kubelet: Kubelet) -> HoldFiles:
    if root.read("/proc/sys/fs/leases-enable") == "0":
        return HoldFiles("the sysctl fs.leases-enable is 0")
    if obstacle := _resolv_conf_obstacle(root, kubelet.resolv_conf):
        return HoldFiles(resolv_conf_obstacle=obstacle)
    return HoldFiles(resolv_conf=kubelet.resolv_conf)


def _resolv_conf_obstacle(root: Root, path: str | None) -> str | None:
    if path == "":
        return "kubelet's resolvConf is empty"
    if path is None:
        return f"kubelet's settings name no resolvConf, and the default is {HOST_RESOLV_CONF}"
    # A lease on this file would delay name look-ups all over the host, and kubelet's own too.
    file = root.path(path)
    if path == HOST_RESOLV_CONF or is_same_file(file, root.path(HOST_RESOLV_CONF)):
        return f"kubelet's resolvConf is the host's {HOST_RESOLV_CONF}"
    try:
        if not file.is_file():
            return f"kubelet's resolvConf, {path}, is not a regular file"
        if file.stat().st_uid != os.geteuid() and not _has_lease_capability():
            return f"another user owns {path}, and the agent lacks CAP_LEASE"
    except OSError as error:
        return f"{path} cannot be examined: {error.strerror}"
    return None


def _has_lease_capability() -> bool:
    effective = re.search(r"^CapEff:\s*(\w+)", Root().read("/proc/self/status") or "", re.M)
    return bool(effective and int(effective[1], 16) >> CAP_LEASE & 1)
