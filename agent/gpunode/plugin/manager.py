"""Keeps one endpoint running for each resource in the snapshot."""

import asyncio

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.latest import Latest
from gpunode.base.root import Root
from gpunode.base.tasks import cancel, first_of
from gpunode.host.inotify import DirectoryWatch
from gpunode.kubelet import PLUGIN_DIRECTORY
from gpunode.model import Snapshot
from gpunode.plugin.endpoint import Endpoint
from gpunode.plugin.outcomes import Outcomes
from gpunode.plugin.rivals import RivalWatch

CHECK_INTERVAL = 1


async def serve_plugins(
    root: Root,
    snapshots: Latest[Snapshot],
    outcomes: Outcomes,
    rivals: RivalWatch,
    board: Board,
    clock: Clock,
) -> None:
    directory = root.path(PLUGIN_DIRECTORY)
    watch = DirectoryWatch(directory)
    endpoints: dict[str, asyncio.Task[None]] = {}
    try:
        while True:
            board.report("inotify", watch.renew())
            rivals.refresh()
            outcomes.allocations.current()  # Kubelet may just have written its checkpoint.
            snapshot = snapshots.value
            for resource in snapshot.resources.keys() - endpoints.keys():
                endpoint = Endpoint(
                    resource, directory, watch.changes, snapshots, outcomes, board, clock
                )
                endpoints[resource] = asyncio.create_task(endpoint.run())
            for resource in endpoints.keys() - snapshot.resources.keys():
                await cancel(endpoints.pop(resource))
            await first_of(
                snapshots.changed_from(snapshot),
                watch.changes.changed_from(watch.changes.value),
                clock.sleep(CHECK_INTERVAL),
            )
            for task in endpoints.values():
                if task.done():
                    task.result()  # Only a bug ends one: pass it on to the supervisor.
    finally:
        await cancel(*endpoints.values())
        watch.close()
