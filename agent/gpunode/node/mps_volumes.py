"""Warns a pod, with an Event, if a volume of its own hides the MPS daemon's /dev/shm."""

import hashlib
import logging
import posixpath
from collections.abc import Iterator
from functools import partial
from typing import Any

from gpunode.config.settings import Config, NodeConfig
from gpunode.model import Allocation, Sharing, Status
from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import in_thread
from gpunode.util.text import timestamp
from gpunode.util.watchable import Watchable

log = logging.getLogger(__name__)

INTERVAL = 5
REASON = "MpsSharedMemoryHidden"


async def warn_of_hidden_memory(
    root: Root, configs: Watchable[Config], statuses: StatusStore, clock: Clock
) -> None:
    """Reads each pod that holds an MPS replica once. A failure is tried again."""
    examined: set[Allocation] = set()
    while True:
        await statuses.until(lambda status: status.node.labels_published and _uses_mps(status))
        clients = set(_mps_clients(statuses.value))
        examined &= clients
        for client in clients - examined:
            try:
                await in_thread(partial(_examine, root, configs.value.node, client, clock))
            except GpunodeError as error:
                log.debug("cannot check the volumes of %s: %s", client.pod, error)
                break
            examined.add(client)
        await clock.sleep(INTERVAL)


def _uses_mps(status: Status) -> bool:
    return bool(_mps_resources(status))


def _mps_resources(status: Status) -> set[str]:
    return {
        name
        for name, resource in status.snapshot.resources.items()
        if any(
            device.config and device.config.sharing is Sharing.MPS for device in resource.devices
        )
    }


def _mps_clients(status: Status) -> Iterator[Allocation]:
    """Yields the allocations of MPS replicas, without the fields that change as a pod runs."""
    resources = _mps_resources(status)
    return (
        Allocation(each.resource, each.device_ids, each.pod, each.container)
        for each in status.allocations or ()
        if each.resource in resources
    )


def _examine(root: Root, config: NodeConfig, client: Allocation, clock: Clock) -> None:
    from gpunode.k8s.client import open_node  # httpx is slow to import.

    with open_node(root, config) as api:
        pod = api.get_pod(*client.pod.split("/"))
        if pod and (volume := _volume_at_shm(pod, client.container)):
            api.record_event(_event(pod, client.container, volume, api.name, clock.wall_time()))


def _volume_at_shm(pod: Any, container_name: str) -> str | None:
    containers = (*pod["spec"]["containers"], *pod["spec"].get("initContainers", ()))
    volumes = (
        mount["name"]
        for container in containers
        if container["name"] == container_name
        for mount in container.get("volumeMounts", ())
        if posixpath.normpath(mount["mountPath"]) == "/dev/shm"
    )
    return next(volumes, None)


def _event(pod: Any, container: str, volume: str, node_name: str, now: float) -> dict[str, Any]:
    names = {key: pod["metadata"][key] for key in ("namespace", "name", "uid")}
    digest = hashlib.sha256(f"{names['uid']} {container} {REASON}".encode()).hexdigest()[:16]
    return {
        "metadata": {"name": f"gpunode.{digest}", "namespace": names["namespace"]},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", **names},
        "source": {"component": "gpunode", "host": node_name},
        "reportingComponent": "gpunode",
        "type": "Warning",
        "reason": REASON,
        "message": f"The volume {volume} hides the MPS daemon's /dev/shm from the container "
        f"{container}, and MPS needs it. Remove that volume mount: the daemon's "
        "/dev/shm is as large as the host's.",
        "count": 1,
        "firstTimestamp": timestamp(now),
        "lastTimestamp": timestamp(now),
    }
