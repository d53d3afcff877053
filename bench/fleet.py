"""Measures the load that many nodes put on the real API server.

See docs/internals/performance.md.
"""

import asyncio
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx

from gpunode.config.settings import Config
from gpunode.model import Driver, DriverState, Inventory, Snapshot, Status
from gpunode.node.publisher import NodePublisher
from gpunode.node.watcher import NodeWatcher
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import cancel
from gpunode.util.watchable import Watchable
from helpers.node import Node
from lab.cluster import Cluster

NODES, REST_SECONDS, OUTAGE_SECONDS, AFTERMATH_SECONDS, DEADLINE = 200, 240, 30, 90, 300
LABELS = {f"nvidia.com/label-{number}": "value" for number in range(30)}
# When each of the nodes' requests began, and its kind.
requests = []


def count_requests():
    send = httpx.Client.send

    def counted(client, request, **options):
        if "gpunode" in request.headers["User-Agent"]:
            requests.append((time.monotonic(), "WATCH" if request.url.query else request.method))
        return send(client, request, **options)

    httpx.Client.send = counted


def node_tasks(root):
    """Returns the agent's tasks that talk to the API server, for one node."""
    inventory = Inventory("nvidia", "nvidia.com/gpu", Driver(DriverState.READY), labels=LABELS)
    statuses = StatusStore(Status(Snapshot((inventory,))))
    configs, clock = Watchable(Config()), Clock()
    watcher = NodeWatcher(Root(root), configs, statuses, clock)
    return watcher.run(), NodePublisher(
        Root(root), configs, watcher.observed, statuses, clock
    ).run()


async def phase(name, awaitable):
    """Awaits one phase, and prints the requests that the nodes made during it."""
    started = time.monotonic()
    await awaitable
    seconds = time.monotonic() - started
    own = [(at, kind) for at, kind in requests if at >= started]
    counts = sorted(Counter(kind for _, kind in own).items())
    mean = ", ".join(f"{count / NODES:.2f} {kind}" for kind, count in counts)
    peak = max(Counter(int(at) for at, _ in own).values(), default=0)
    print(f"{name}, {seconds:.0f} s: for each node {mean}; at most {peak} in a second", flush=True)


async def until_labelled(cluster):
    deadline = time.monotonic() + DEADLINE
    while time.monotonic() < deadline:
        nodes = (await asyncio.to_thread(cluster.get, "nodes"))["items"]
        if all(LABELS.items() <= node["metadata"].get("labels", {}).items() for node in nodes):
            return
        await asyncio.sleep(1)
    raise TimeoutError("the labels have not converged")


async def main(directory, cluster):
    authority = cluster.start()
    nodes = [Node(directory / str(n), cluster, authority).join().register() for n in range(NODES)]
    count_requests()
    running = asyncio.gather(*(task for node in nodes for task in node_tasks(node.root)))
    await phase("Until all are labelled", until_labelled(cluster))
    await phase("Settling", asyncio.sleep(30))
    await phase("At rest", asyncio.sleep(REST_SECONDS))
    cluster.stop_api_server()
    await phase("With the API server down", asyncio.sleep(OUTAGE_SECONDS))
    back = asyncio.to_thread(cluster.start_api_server), asyncio.sleep(AFTERMATH_SECONDS)
    await phase("From its start on", asyncio.gather(*back))
    await until_labelled(cluster)
    assert not running.done(), running.exception()
    await cancel(running)


with tempfile.TemporaryDirectory(prefix="gpunode-") as scratch:
    control_plane = Cluster(Path(scratch, "cluster"))
    try:
        asyncio.run(main(Path(scratch), control_plane))
    finally:
        control_plane.stop()
