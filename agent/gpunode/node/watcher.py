"""Watches our Node, for its profile label, its pod ranges and others' changes to what is ours."""

import asyncio
import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gpunode.config.settings import Config, NodeConfig
from gpunode.model import PROFILE_LABEL, Status
from gpunode.node.backoff import Backoff
from gpunode.node.condition import TYPE
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.files import make_public_directory, write_atomically
from gpunode.util.networks import public_networks, read_networks
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of, in_thread
from gpunode.util.watchable import Watchable

# A watch that ends sooner has failed, whatever it said first.
MIN_SECONDS = 5


class NodeWatcher:
    def __init__(
        self, root: Root, configs: Watchable[Config], statuses: StatusStore, clock: Clock
    ) -> None:
        # What matters to us of the Node, as last seen.
        self.seen = Watchable[object](None)
        self._root = root
        self._configs = configs
        self._statuses = statuses
        self._clock = clock

    async def run(self) -> None:
        # httpx is slow to import, and must not compete with the first poll.
        await self._statuses.until(lambda status: status.snapshot.complete)
        while True:
            config = self._configs.value.node
            if not config.enabled:
                self._statuses.pod_ranges.set(())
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
                mended = self._statuses.until(partial(_is_mended, self._statuses.value))
                await first_of(self._clock.sleep(backoff.next_delay()), mended)
        finally:
            is_over.set()

    def _take(self, node: Any) -> None:
        metadata, status = node["metadata"], node.get("status") or {}
        labels = metadata.get("labels") or {}
        if labels.get(PROFILE_LABEL, "") != self._statuses.value.profile_label:
            self._statuses.profile_label.set(labels.get(PROFILE_LABEL, ""))
        if (pod_ranges := public_pod_ranges(node)) != self._statuses.value.pod_ranges:
            self._statuses.pod_ranges.set(pod_ranges)
        ours = [each for each in status.get("conditions") or () if each["type"] == TYPE]
        self.seen.set((labels, ours, status.get("allocatable")))


def _differs(before: NodeConfig, config: Config) -> bool:
    return config.node != before


def _is_mended(before: Status, now: Status) -> bool:
    return now.node.labels_published and not before.node.labels_published


def _watch(root: Root, config: NodeConfig, tell: Callable[[Any], bool]) -> float:
    """Returns for how long the server has asked to be left alone."""
    from gpunode.k8s.client import NodeError, open_node

    try:
        with open_node(root, config) as api:
            api.watch(tell)
    except NodeError as error:
        return error.retry_after
    return 0


log = logging.getLogger(__name__)

POD_RANGES_FILE = "/var/lib/gpunode/pod-ranges"


def public_pod_ranges(node: Any) -> tuple[str, ...]:
    return tuple(map(str, public_networks((node.get("spec") or {}).get("podCIDRs") or ())))


async def remember_pod_ranges(root: Root, statuses: StatusStore) -> None:
    """Posts the stored ranges unless the present ones are known, and stores each change."""
    path = root.path(POD_RANGES_FILE)
    try:
        stored = await in_thread(partial(read_networks, path))
    except (OSError, ValueError) as error:
        log.warning("cannot read the Node's pod ranges from %s: %s", path, describe(error))
        stored = None
    if statuses.value.pod_ranges is None:
        statuses.pod_ranges.set(stored)
    while True:
        stored = (await statuses.until(partial(_has_other_ranges, stored))).pod_ranges
        try:
            await in_thread(partial(_store, path, stored or ()))
        except OSError as error:
            log.warning("cannot store the Node's pod ranges in %s: %s", path, describe(error))


def _has_other_ranges(stored: tuple[str, ...] | None, status: Status) -> bool:
    return status.pod_ranges != stored


def _store(path: Path, ranges: tuple[str, ...]) -> None:
    if ranges:
        make_public_directory(path.parent)
        write_atomically(path, "".join(f"{each}\n" for each in ranges))
    else:
        path.unlink(missing_ok=True)
