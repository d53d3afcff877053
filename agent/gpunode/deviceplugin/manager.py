"""Keeps one endpoint running for each resource in the snapshot."""

import asyncio

from gpunode.deviceplugin.conflicts import ConflictWatch
from gpunode.deviceplugin.endpoint import Endpoint, socket_name
from gpunode.deviceplugin.handover import Handover
from gpunode.deviceplugin.metrics import AllocateRecorder
from gpunode.host.inotify import DirectoryWatch
from gpunode.kubelet import PLUGIN_DIRECTORY
from gpunode.model import Snapshot
from gpunode.resources.injection.cdi_watch import CdiWatch
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import cancel, first_of
from gpunode.util.watchable import Watchable

CHECK_INTERVAL = 1


async def serve_plugins(
    root: Root,
    snapshots: Watchable[Snapshot],
    recorder: AllocateRecorder,
    cdi: CdiWatch,
    conflicts: ConflictWatch,
    handover: Handover,
    statuses: StatusStore,
    clock: Clock,
) -> None:
    """Runs until it is cancelled, starting and stopping endpoints as the resources change."""
    directory = root.path(PLUGIN_DIRECTORY)
    watch = DirectoryWatch(directory)
    endpoints: dict[str, asyncio.Task[None]] = {}
    try:
        while True:
            statuses.set_problems("inotify", watch.renew())
            conflicts.refresh()
            recorder.allocations.current()  # Kubelet may just have written its checkpoint.
            snapshot = snapshots.value
            for resource in snapshot.resources.keys() - endpoints.keys():
                endpoint = Endpoint(
                    resource,
                    directory,
                    watch.changes,
                    snapshots,
                    recorder,
                    cdi,
                    handover,
                    statuses,
                    clock,
                )
                endpoints[resource] = asyncio.create_task(endpoint.run())
            for resource in endpoints.keys() - snapshot.resources.keys():
                await cancel(endpoints.pop(resource))
            if snapshot.is_complete:
                served = (name for name in endpoints if not statuses.value.is_on_standby(name))
                handover.close_all_but({directory / socket_name(name) for name in served})
            await first_of(
                snapshots.changed_from(snapshot),
                watch.changes.changed_from(watch.changes.value),
                clock.sleep(CHECK_INTERVAL),
            )
            for task in endpoints.values():
                if task.done():
                    task.result()  # Only a bug ends an endpoint. This raises it to the supervisor.
    finally:
        await cancel(*endpoints.values())
        watch.close()
