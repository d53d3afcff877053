"""Keeps the Node's labels and condition in line with the snapshot. Nothing else waits for it."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from gpunode.config.settings import Config, NodeConfig
from gpunode.model import NodeStatus, Snapshot, Status
from gpunode.node.backoff import Backoff, jittered
from gpunode.node.condition import condition_of
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of, in_thread
from gpunode.util.watchable import Watchable

if TYPE_CHECKING:
    from gpunode.node.sync import Outcome

RESYNC_INTERVAL = 60


class NodePublisher:
    def __init__(
        self,
        root: Root,
        configs: Watchable[Config],
        seen: Watchable[object],
        statuses: StatusStore,
        clock: Clock,
    ) -> None:
        self._root = root
        self._configs = configs
        self._seen = seen
        self._statuses = statuses
        self._clock = clock

    async def run(self) -> None:
        retries, repairs = Backoff(), Backoff()
        while True:
            status = await self._statuses.until(lambda status: status.snapshot.complete)
            config, seen = self._configs.value, self._seen.value
            outcome = await self._publish(config.node, status.snapshot)
            if outcome:
                await self._clock.sleep(outcome.retry_after)
            is_settled = not outcome or (
                not outcome.problem and outcome.allocatable == _healthy_counts(status.snapshot)
            )
            if is_settled:
                retries.reset()
            # Another labeller may put its values back at once, and that must not become a race.
            calm = repairs.next_delay() if outcome and outcome.has_patched else 0
            cause = await first_of(
                self._configs.changed_from(config),
                self._statuses.until(partial(_concerns_node, status)),
                self._until_changed_by_others(seen, calm),
                self._clock.sleep(
                    jittered(RESYNC_INTERVAL) if is_settled else retries.next_delay()
                ),
            )
            if isinstance(cause, Config | Status):
                retries.reset()
            if isinstance(cause, Config | Status) or (cause is None and is_settled and not calm):
                repairs.reset()

    async def _until_changed_by_others(self, seen: object, calm: float) -> bool:
        await self._clock.sleep(calm)
        await self._seen.changed_from(seen)
        return True

    async def _publish(self, config: NodeConfig, snapshot: Snapshot) -> "Outcome | None":
        is_enabled = config.enabled and not snapshot.is_shadow
        if not is_enabled:
            self._statuses.node.set(NodeStatus(is_enabled=False))
            self._statuses.set_problems("node")
            return None
        self._statuses.node.set(replace(self._statuses.node.value, is_enabled=True))
        outcome = await in_thread(
            partial(_sync, self._root, config, snapshot, self._clock.wall_time())
        )
        self._statuses.node.set(NodeStatus(True, outcome.node_name, outcome.allocatable))
        self._statuses.set_problems("node", outcome.problem)
        return outcome


def _sync(root: Root, config: NodeConfig, snapshot: Snapshot, wall_time: float) -> "Outcome":
    # httpx is slow to import. Here that happens off the event loop, once GPUs are served.
    from gpunode.node.sync import sync_node

    return sync_node(root, config, snapshot, wall_time)


def _healthy_counts(snapshot: Snapshot) -> dict[str, int]:
    return {resource: each.healthy_count for resource, each in snapshot.resources.items()}


def _concerns_node(before: Status, now: Status) -> bool:
    """A change that the Node should show. A kubelet that connects has often just made the Node."""
    return (
        now.snapshot.labels != before.snapshot.labels
        or now.snapshot.label_file != before.snapshot.label_file
        or now.snapshot.is_shadow != before.snapshot.is_shadow
        or now.snapshot.is_authoritative != before.snapshot.is_authoritative
        or _healthy_counts(now.snapshot) != _healthy_counts(before.snapshot)
        or condition_of(now.snapshot) != condition_of(before.snapshot)
        or now.connected_resources != before.connected_resources
    )
