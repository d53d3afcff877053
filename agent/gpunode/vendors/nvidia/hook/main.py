"""The hook's entry point. It gets the container's OCI state on standard input."""

import json
import os
import struct
import sys
import syslog

from . import compat, ld_cache
from .rootfs import RootFs

LOG_NAME = "gpunode-hook"
MAX_COMPAT_DIRECTORIES = 4


def update_cache(rootfs: RootFs, libraries: list[str], compat_version: str | None) -> None:
    """Points the image's ld cache at the libraries, which are paths inside the container.

    `compat_version` is the host driver's version, or None to rule out forward compatibility.
    An image that has no cache is left as it is.
    """
    if not (file := rootfs.open(ld_cache.PATH)):
        return
    with file:
        cache = ld_cache.LdCache(file.read(ld_cache.MAX_BYTES + 1))
    wanted = {os.path.basename(path): path for path in libraries}
    if compat_version:
        cached = map(os.path.dirname, cache.paths("libcuda.so.1"))
        for directory in [compat.USUAL_DIRECTORY, *cached][:MAX_COMPAT_DIRECTORIES]:
            if newer := compat.usable_libraries(rootfs, directory, compat_version):
                wanted |= newer
                break
    for name, path in wanted.items():
        cache.set(name, path)
    rootfs.replace(ld_cache.PATH, cache.to_bytes())


def main() -> None:
    """Updates a container's ld cache, and logs the reason if it cannot.

    The only argument is JSON, with the keys `driver_version`, `libraries` and `no_compat_nodes`.
    """
    settings, state = json.loads(sys.argv[1]), json.load(sys.stdin)
    with open(os.path.join(state["bundle"], "config.json"), "rb") as file:
        spec = json.load(file)
    nodes = {device["path"] for device in spec.get("linux", {}).get("devices") or ()}
    allows_compat = nodes.isdisjoint(settings["no_compat_nodes"])
    try:
        rootfs = RootFs(os.path.join(state["bundle"], spec["root"]["path"]))
        version = settings["driver_version"] if allows_compat else None
        update_cache(rootfs, settings["libraries"], version)
    except (OSError, ValueError, struct.error) as error:
        cause = "it is truncated" if isinstance(error, struct.error) else error
        message = f"The ld cache of container {state['id']} was not updated: {cause}"
        syslog.openlog(LOG_NAME)
        syslog.syslog(syslog.LOG_WARNING, message)
        sys.exit(message)
