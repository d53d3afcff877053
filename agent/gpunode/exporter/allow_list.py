"""Decides which clients the exporter answers, and keeps a record of those that it refuses."""

import logging
import math
from dataclasses import replace
from functools import lru_cache

from gpunode.config.settings import Config
from gpunode.model import Problem, RefusedClient, Severity, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.networks import INTERNAL, Address, NetworkSet, parse_address, parse_network
from gpunode.util.status_store import StatusStore
from gpunode.util.watchable import Watchable

log = logging.getLogger(__name__)

# Anyone can cause a refusal, so the record and the log have fixed limits.
MAX_CLIENTS = 16
KEEP_SECONDS = 3600
LOG_INTERVAL = 60
REVIEW_INTERVAL = 1
PROBLEM_KEY = "metrics allow list"
# This is a note so that it does not change the node's state. Its text names no client, so that it
# is logged only once.
REFUSED = Problem(
    problem_ids.METRICS_REFUSED,
    Severity.NOTE,
    "a client was refused the metrics, since its address is public and not in metrics.allow",
    "`gpunode status` lists the clients. If one is your scraper, add it to metrics.allow.",
)


class AllowList:
    """The clients that may scrape: internal addresses, the Node's pods and `metrics.allow`."""

    def __init__(self, configs: Watchable[Config], statuses: StatusStore, clock: Clock) -> None:
        self._configs = configs
        self._statuses = statuses
        self._clock = clock
        self._logged_at = -math.inf

    def includes(self, address: Address) -> bool:
        allowed, pod_ranges = self._configs.value.metrics.allow, self._statuses.value.pod_ranges
        return address in _networks(allowed, pod_ranges or ())

    def record_refusal(self, address: Address) -> None:
        """Adds the client to those that `gpunode status` lists as refused."""
        clients = {client.address: client for client in self._statuses.value.refused_clients}
        client = clients.pop(str(address), RefusedClient(str(address)))
        if not client.requests and self._clock.now() - self._logged_at >= LOG_INTERVAL:
            self._logged_at = self._clock.now()
            log.info("refused the metrics to %s, which is not in metrics.allow", address)
        client = replace(client, requests=client.requests + 1, last_at=self._clock.wall_time())
        self._publish((client, *clients.values())[:MAX_CLIENTS])

    async def review_refusals(self) -> None:
        """Forgets each refused client once it is allowed, or has been silent for KEEP_SECONDS."""
        while await self._statuses.until(lambda status: status.refused_clients):
            await self._clock.sleep(REVIEW_INTERVAL)
            oldest = self._clock.wall_time() - KEEP_SECONDS
            self._publish(
                tuple(
                    client
                    for client in self._statuses.value.refused_clients
                    if client.last_at > oldest and not self.includes(parse_address(client.address))
                )
            )

    def _publish(self, clients: tuple[RefusedClient, ...]) -> None:
        self._statuses.refused_clients.set(clients, notify=False)
        self._statuses.set_problems(PROBLEM_KEY, REFUSED if clients else None)


@lru_cache(maxsize=1)
def _networks(allowed: tuple[str, ...], pod_ranges: tuple[str, ...]) -> NetworkSet:
    return NetworkSet((*INTERNAL, *map(parse_network, (*allowed, *pod_ranges))))
