"""Sends a warning Event to a pod if one of its volumes hides the MPS daemon's /dev/shm."""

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


async def warn_of_hidden_shm(
    root: Root, configs: Watchable[Config], statuses: StatusStore, clock: Clock
) -> None:
    """Checks each pod that is allocated an MPS replica once. A check that fails is retried."""
    checked: set[Allocation] = set()
    while True:
        await statuses.until(lambda status: status.node.labels_published and _mps_resources(status))
        clients = set(_mps_clients(statuses.value))
        checked &= clients
        for client in clients - checked:
            try:
                await in_thread(partial(_check_pod, root, configs.value.node, client, clock))
            except GpunodeError as error:
                log.debug("cannot check the volumes of %s: %s", client.pod, error)
                break
            checked.add(client)
        await clock.sleep(INTERVAL)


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
        Allocation(allocation.resource, allocation.device_ids, allocation.pod, allocation.container)
        for allocation in status.allocations or ()
        if allocation.resource in resources
    )


def _check_pod(root: Root, config: NodeConfig, client: Allocation, clock: Clock) -> None:
    from gpunode.k8s.client import open_node  # httpx is slow to import.

    with open_node(root, config) as api:
        pod = api.get_pod(*client.pod.split("/"))
        if pod and (volume := _volume_at_shm(pod, client.container)):
            api.record_event(_event(pod, client.container, volume, api.name, clock.wall_time()))


def _volume_at_shm(pod: Any, container_name: str) -> str | None:
    """Returns the name of the volume that the container mounts at /dev/shm, if any."""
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
