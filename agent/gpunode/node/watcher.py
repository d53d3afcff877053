"""Watches our Node, for its profile label, its pod ranges and others' changes to what is ours."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.latest import Latest
from gpunode.base.root import Root
from gpunode.base.tasks import first_of, in_thread
from gpunode.config.settings import Config, NodeConfig
from gpunode.model import PROFILE_LABEL, Status
from gpunode.node.backoff import Backoff
from gpunode.node.condition import TYPE
from gpunode.node.pod_ranges import public_pod_ranges

# A watch that ends sooner has failed, whatever it said first.
MIN_SECONDS = 5


class NodeWatcher:
    def __init__(self, root: Root, configs: Latest[Config], board: Board, clock: Clock) -> None:
        # What matters to us of the Node, as last seen.
        self.seen = Latest[object](None)
        self._root = root
        self._configs = configs
        self._board = board
        self._clock = clock

    async def run(self) -> None:
        # httpx is slow to import, and must not compete with the first poll.
        await self._board.until(lambda status: status.snapshot.complete)
        while True:
            config = self._configs.value.node
            if not config.enabled:
                self._board.post(pod_ranges=())
            watching = [self._keep_watching(config)] if config.enabled else []
            await first_of(self._configs.until(partial(_differs, config)), *watching)

    async def _keep_watching(self, config: NodeConfig) -> None:
        """Every watch begins with the Node as it is, so there is no position that could expire."""
        backoff, loop, is_over = Backoff(), asyncio.get_running_loop(), threading.Event()

        def tell(node: Any) -> bool:
            if not is_over.is_set():
                loop.call_soon_threadsafe(self._take, node)
            return not is_over.is_set()

        try:
            while True:
                began = self._clock.now()
                retry_after = await in_thread(partial(_watch, self._root, config, tell))
                if self._clock.now() - began >= MIN_SECONDS:
                    backoff.reset()
                # The publisher says what is wrong, and may be the first to find it mended.
                await self._clock.sleep(retry_after)
                mended = self._board.until(partial(_is_mended, self._board.value))
                await first_of(self._clock.sleep(backoff.next_delay()), mended)
        finally:
            is_over.set()

    def _take(self, node: Any) -> None:
        metadata, status = node["metadata"], node.get("status") or {}
        labels = metadata.get("labels") or {}
        if labels.get(PROFILE_LABEL, "") != self._board.value.profile_label:
            self._board.post(profile_label=labels.get(PROFILE_LABEL, ""))
        if (pod_ranges := public_pod_ranges(node)) != self._board.value.pod_ranges:
            self._board.post(pod_ranges=pod_ranges)
        ours = [each for each in status.get("conditions") or () if each["type"] == TYPE]
        self.seen.set((labels, ours, status.get("allocatable")))


def _differs(before: NodeConfig, config: Config) -> bool:
    return config.node != before


def _is_mended(before: Status, now: Status) -> bool:
    return now.labels_published and not before.labels_published


def _watch(root: Root, config: NodeConfig, tell: Callable[[Any], bool]) -> float:
    """Returns for how long the server has asked to be left alone."""
    from gpunode.node.api import NodeError, open_node

    try:
        with open_node(root, config) as api:
            api.watch(tell)
    except NodeError as error:
        return error.retry_after
    return 0
