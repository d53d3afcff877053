"""Keeps the Node's labels and condition in line with the snapshot. Nothing else waits for it."""

import random
from functools import partial
from typing import TYPE_CHECKING

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.latest import Latest
from gpunode.base.root import Root
from gpunode.base.tasks import first_of, in_thread
from gpunode.config.settings import Config, NodeConfig
from gpunode.model import Snapshot, Status
from gpunode.node.condition import condition_of

if TYPE_CHECKING:
    from gpunode.node.sync import Outcome

FIRST_RETRY = 1
RESYNC_INTERVAL = 60


class NodePublisher:
    def __init__(self, root: Root, configs: Latest[Config], board: Board, clock: Clock) -> None:
        self._root = root
        self._configs = configs
        self._board = board
        self._clock = clock

    async def run(self) -> None:
        await self._board.until(lambda status: status.snapshot.complete)
        retry = FIRST_RETRY
        while True:
            config, status = self._configs.value, self._board.value
            is_settled = await self._publish(config.node, status.snapshot)
            delay = RESYNC_INTERVAL if is_settled else retry
            retry = FIRST_RETRY if is_settled else min(2 * retry, RESYNC_INTERVAL)
            if await first_of(
                self._configs.changed_from(config),
                self._board.until(partial(_concerns_node, status)),
                # Jittered, so that a fleet does not call in step after an outage.
                self._clock.sleep(delay * random.uniform(0.8, 1)),
            ):
                retry = FIRST_RETRY

    async def _publish(self, config: NodeConfig, snapshot: Snapshot) -> bool:
        """Whether the Node now shows all that it should, kubelet's count included."""
        self._board.post(node_enabled=config.enabled)
        if not config.enabled:
            self._board.post(node_name=None, labels_published=False, node_allocatable=None)
            self._board.report("node")
            return True
        outcome = await in_thread(
            partial(_sync, self._root, config, snapshot, self._clock.wall_time())
        )
        self._board.post(
            node_name=outcome.node_name,
            labels_published=outcome.problem is None,
            node_allocatable=outcome.allocatable,
        )
        self._board.report("node", outcome.problem)
        return outcome.allocatable == _healthy_counts(snapshot)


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
        or now.snapshot.conclusive != before.snapshot.conclusive
        or _healthy_counts(now.snapshot) != _healthy_counts(before.snapshot)
        or condition_of(now.snapshot) != condition_of(before.snapshot)
        or now.connected_resources != before.connected_resources
    )
