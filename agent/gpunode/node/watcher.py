"""Watches this host's Node for its profile label, its pod ranges and changes to what we set."""

import asyncio
import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gpunode.config.settings import Config, NodeConfig
from gpunode.model import PROFILE_LABEL, Status
from gpunode.node.condition import TYPE
from gpunode.util.backoff import Backoff, jittered
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.files import make_public_directory, write_atomically
from gpunode.util.networks import public_networks, read_networks
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of, in_thread
from gpunode.util.watchable import Watchable

log = logging.getLogger(__name__)

POD_RANGES_FILE = "/var/lib/gpunode/pod-ranges"
# A watch that ends sooner than this counts as failed, even if it delivered the Node first.
MIN_WATCH_SECONDS = 5


def api_backoff() -> Backoff:
    """Returns the delays between repeated calls to the API server, before jitter."""
    return Backoff(1, 60)


class NodeWatcher:
    """Keeps a watch open on the Node, and copies what it sees into the status."""

    def __init__(
        self, root: Root, configs: Watchable[Config], statuses: StatusStore, clock: Clock
    ) -> None:
        # The Node's labels, our condition and the allocatable counts, as last seen.
        self.observed = Watchable[object](None)
        self._root = root
        self._configs = configs
        self._statuses = statuses
        self._clock = clock

    async def run(self) -> None:
        # httpx is slow to import, and must not compete with the first poll.
        await self._statuses.until(lambda status: status.snapshot.is_complete)
        while True:
            config = self._configs.value.node
            if not config.enabled:
                self._statuses.pod_ranges.set(())
            watching = [self._keep_watching(config)] if config.enabled else []
            await first_of(self._configs.until(partial(_differs, config)), *watching)

    async def _keep_watching(self, config: NodeConfig) -> None:
        """Starts a new watch whenever one ends.

        Each watch begins with the Node's current state, so no resource version can expire.
        """
        backoff, loop, stopped = api_backoff(), asyncio.get_running_loop(), threading.Event()

        def on_node(node: Any) -> bool:
            if not stopped.is_set():
                loop.call_soon_threadsafe(self._apply, node)
            return not stopped.is_set()

        try:
            while True:
                began = self._clock.now()
                retry_after = await in_thread(partial(_watch, self._root, config, on_node))
                if self._clock.now() - began >= MIN_WATCH_SECONDS:
                    backoff.reset()
                # The publisher reports the failure, and may be the first to see that it has ended.
                await self._clock.sleep(retry_after)
                recovered = self._statuses.until(partial(_has_recovered, self._statuses.value))
                await first_of(self._clock.sleep(jittered(backoff.next_delay())), recovered)
        finally:
            stopped.set()

    def _apply(self, node: Any) -> None:
        metadata, status = node["metadata"], node.get("status") or {}
        labels = metadata.get("labels") or {}
        if labels.get(PROFILE_LABEL, "") != self._statuses.value.profile_label:
            self._statuses.profile_label.set(labels.get(PROFILE_LABEL, ""))
        if (pod_ranges := public_pod_ranges(node)) != self._statuses.value.pod_ranges:
            self._statuses.pod_ranges.set(pod_ranges)
        ours = [
            condition for condition in status.get("conditions") or () if condition["type"] == TYPE
        ]
        self.observed.set((labels, ours, status.get("allocatable")))


def _differs(before: NodeConfig, config: Config) -> bool:
    return config.node != before


def _has_recovered(before: Status, now: Status) -> bool:
    return now.node.labels_published and not before.node.labels_published


def _watch(root: Root, config: NodeConfig, on_node: Callable[[Any], bool]) -> float:
    """Runs one watch, and returns how many seconds the API server has asked us to wait."""
    from gpunode.k8s.client import NodeError, open_node  # httpx is slow to import.

    try:
        with open_node(root, config) as api:
            api.watch(on_node)
    except NodeError as error:
        return error.retry_after
    return 0


def public_pod_ranges(node: Any) -> tuple[str, ...]:
    """Returns the Node's `podCIDRs` that are not internal addresses."""
    return tuple(map(str, public_networks((node.get("spec") or {}).get("podCIDRs") or ())))


async def remember_pod_ranges(root: Root, statuses: StatusStore) -> None:
    """Saves the pod ranges whenever they change, and uses the saved ones until the Node is read."""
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
        write_atomically(path, "".join(f"{network}\n" for network in ranges))
    else:
        path.unlink(missing_ok=True)
