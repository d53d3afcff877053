"""Keeps the Node's labels and condition up to date. No other task waits for the API server."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from gpunode.config.settings import Config, NodeConfig
from gpunode.model import NodeStatus, Snapshot, Status
from gpunode.node.condition import condition_of
from gpunode.node.watcher import api_backoff
from gpunode.util.backoff import jittered
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of, in_thread
from gpunode.util.watchable import Watchable

if TYPE_CHECKING:
    from gpunode.node.sync import SyncResult

RESYNC_INTERVAL = 60


class NodePublisher:
    """Updates the Node when the snapshot, the configuration or the Node itself changes.

    It also checks the Node every RESYNC_INTERVAL, and sooner while an update fails or the Node's
    allocatable counts differ from the healthy devices.
    """

    def __init__(
        self,
        root: Root,
        configs: Watchable[Config],
        observed: Watchable[object],
        statuses: StatusStore,
        clock: Clock,
    ) -> None:
        self._root = root
        self._configs = configs
        self._observed = observed
        self._statuses = statuses
        self._clock = clock

    async def run(self) -> None:
        retries, repairs = api_backoff(), api_backoff()
        while True:
            status = await self._statuses.until(lambda status: status.snapshot.is_complete)
            config, observed = self._configs.value, self._observed.value
            result = await self._publish(config.node, status.snapshot)
            if result:
                await self._clock.sleep(result.retry_after)
            is_settled = not result or (
                not result.problem and result.allocatable == _healthy_counts(status.snapshot)
            )
            if is_settled:
                retries.reset()
            # Another labeller may restore its own values at once. Repairs back off, so that the two
            # do not overwrite each other in a tight loop.
            repair_delay = jittered(repairs.next_delay()) if result and result.has_patched else 0
            cause = await first_of(
                self._configs.changed_from(config),
                self._statuses.until(partial(_needs_update, status)),
                self._until_changed_by_others(observed, repair_delay),
                self._clock.sleep(
                    jittered(RESYNC_INTERVAL if is_settled else retries.next_delay())
                ),
            )
            has_new_input = isinstance(cause, Config | Status)
            if has_new_input:
                retries.reset()
            if has_new_input or (cause is None and is_settled and not repair_delay):
                repairs.reset()

    async def _until_changed_by_others(self, observed: object, repair_delay: float) -> bool:
        await self._clock.sleep(repair_delay)
        await self._observed.changed_from(observed)
        return True

    async def _publish(self, config: NodeConfig, snapshot: Snapshot) -> "SyncResult | None":
        """Updates the Node and the status. Returns None if publishing is turned off."""
        is_enabled = config.enabled and not snapshot.is_shadow
        if not is_enabled:
            self._statuses.node.set(NodeStatus(is_enabled=False))
            self._statuses.set_problems("node")
            return None
        self._statuses.node.set(replace(self._statuses.node.value, is_enabled=True))
        result = await in_thread(
            partial(_sync, self._root, config, snapshot, self._clock.wall_time())
        )
        self._statuses.node.set(NodeStatus(True, result.node_name, result.allocatable))
        self._statuses.set_problems("node", result.problem)
        return result


def _sync(root: Root, config: NodeConfig, snapshot: Snapshot, wall_time: float) -> "SyncResult":
    # httpx is slow to import, so it is imported in this thread, after the first snapshot.
    from gpunode.node.sync import sync_node

    return sync_node(root, config, snapshot, wall_time)


def _healthy_counts(snapshot: Snapshot) -> dict[str, int]:
    return {name: resource.healthy_count for name, resource in snapshot.resources.items()}


def _needs_update(before: Status, now: Status) -> bool:
    """Whether the status has changed in a way that the Node should show.

    A new connection from kubelet counts too, since kubelet has often just created the Node.
    """
    return (
        now.snapshot.labels != before.snapshot.labels
        or now.snapshot.label_file != before.snapshot.label_file
        or now.snapshot.is_shadow != before.snapshot.is_shadow
        or now.snapshot.is_authoritative != before.snapshot.is_authoritative
        or _healthy_counts(now.snapshot) != _healthy_counts(before.snapshot)
        or condition_of(now.snapshot) != condition_of(before.snapshot)
        or now.connected_resources != before.connected_resources
    )
