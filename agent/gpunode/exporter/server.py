"""Listens on the metrics ports, and reopens them when the config changes."""

import asyncio
import importlib
import socket
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

from gpunode.config.metrics import MetricsConfig
from gpunode.config.settings import Config
from gpunode.exporter.allow_list import AllowList
from gpunode.exporter.tls import Certificates
from gpunode.model import Problem, Severity, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.networks import parse_address
from gpunode.util.root import Root
from gpunode.util.servers import Connections, next_client
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of, in_thread
from gpunode.util.watchable import Watchable

if TYPE_CHECKING:
    from gpunode.exporter.exposition import Exposition, VendorMetrics

RETRY_INTERVAL = 2
MAX_CONNECTIONS = 64
REQUEST_DEADLINE = 10
# The pause after accepting a client. A flood then waits in the kernel's queue, and the event loop
# stays free for kubelet's calls.
ACCEPT_INTERVAL = 0.005
# The keys under which the exporter's problems are kept in the status.
FIRST_PORT, SECOND_PORT, CERTIFICATE = "metrics", "second metrics port", "metrics certificate"


class Exporter:
    """The task that serves the metrics. A port that is taken is retried until it is free."""

    def __init__(
        self,
        root: Root,
        vendor_metrics: "VendorMetrics",
        configs: Watchable[Config],
        statuses: StatusStore,
        clock: Clock,
    ) -> None:
        self._root = root
        self._vendor_metrics = vendor_metrics
        self._configs = configs
        self._statuses = statuses
        self._clock = clock
        self._allow_list = AllowList(configs, statuses, clock)
        self._exposition: Exposition | None = None
        self._connections = Connections(self._answer, clock, MAX_CONNECTIONS, REQUEST_DEADLINE)

    async def run(self) -> None:
        while True:
            config = _effective_config(self._configs.value)
            reconfigured = self._configs.until(partial(_ports_changed, config))
            try:
                await first_of(
                    self._serve(config), self._allow_list.review_refusals(), reconfigured
                )
            finally:
                self._statuses.exporter.set(replace(self._statuses.exporter.value, address=None))
                await self._connections.close()
            for key in (FIRST_PORT, SECOND_PORT, CERTIFICATE):
                self._statuses.set_problems(key)

    async def _serve(self, config: MetricsConfig) -> None:
        if not config.enabled:
            await asyncio.Event().wait()
        certificates = Certificates(self._root, config.tls) if config.tls else None
        ports = {FIRST_PORT: config.listen, SECOND_PORT: config.also_listen}
        await first_of(
            *([self._reload_certificates(certificates)] if certificates else []),
            *(
                self._listen(key, address, certificates)
                for key, address in ports.items()
                if address
            ),
        )

    async def _reload_certificates(self, certificates: Certificates) -> None:
        while True:
            self._statuses.set_problems(CERTIFICATE, certificates.refresh())
            await self._clock.sleep(RETRY_INTERVAL)

    async def _listen(self, key: str, address: str, certificates: Certificates | None) -> None:
        while certificates and not certificates.context:
            await self._clock.sleep(RETRY_INTERVAL)
        with await self._bind_when_free(key, address) as listener:
            bound = f"{address.rpartition(':')[0]}:{listener.getsockname()[1]}"
            if key == FIRST_PORT:
                section = self._statuses.exporter
                section.set(replace(section.value, address=bound, uses_tls=bool(certificates)))
            self._statuses.set_problems(key)
            while True:
                client = await next_client(listener, self._clock)
                self._connections.admit(client, certificates.context if certificates else None)
                await self._clock.sleep(ACCEPT_INTERVAL)

    async def _bind_when_free(self, key: str, address: str) -> socket.socket:
        while True:
            try:
                return _bind(address)
            except OSError as error:
                self._statuses.set_problems(key, _cannot_listen(address, error))
            await self._clock.sleep(RETRY_INTERVAL)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not (peer := writer.get_extra_info("peername")):
            return  # The client has reset the connection already.
        if not self._exposition:
            # h11 is slow to import, so that is put off until the first request, and done in a
            # thread. This keeps it from delaying the agent's start or kubelet's calls.
            await in_thread(partial(importlib.import_module, "gpunode.exporter.http"))
        from gpunode.exporter.exposition import Exposition
        from gpunode.exporter.http import read_request, refuse, respond

        self._exposition = self._exposition or Exposition(self._vendor_metrics, self._clock)
        request, client = await read_request(reader), parse_address(peer[0])
        # There is a `peercert` only if the handshake has verified it against `client_ca`.
        if writer.get_extra_info("peercert") or self._allow_list.includes(client):
            scrape = partial(self._scrape, self._exposition)
            writer.write(respond(request, self._statuses.value, scrape))
            return
        if request:  # A port scan sends no HTTP request, and is not recorded.
            self._allow_list.record_refusal(client)
        writer.write(refuse(request, client))

    def _scrape(self, exposition: "Exposition") -> bytes:
        exporter, checkup = self._statuses.exporter.value, self._statuses.checkup.value
        # Watchers are woken only by the first scrape since the last checkup began, because the
        # checkup is the only task that waits for one.
        is_first = exporter.scrapes == checkup.scrapes_at_start
        self._statuses.exporter.set(replace(exporter, scrapes=exporter.scrapes + 1), is_first)
        return exposition.render(self._statuses.value, self._configs.value.metrics)


def _effective_config(config: Config) -> MetricsConfig:
    """Returns the metrics config, disabled in shadow mode as the old exporter may have the port."""
    return replace(config.metrics, enabled=False) if config.shadow else config.metrics


def _ports_changed(metrics: MetricsConfig, config: Config) -> bool:
    """Returns whether the ports must be reopened. Other settings apply from the next scrape."""
    ports = attrgetter("enabled", "listen", "also_listen", "tls")
    return ports(_effective_config(config)) != ports(metrics)


def _bind(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    if host.startswith("["):
        return socket.create_server((host.strip("[]"), int(port)), family=socket.AF_INET6)
    if not host and socket.has_dualstack_ipv6():
        return socket.create_server(("", int(port)), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server((host, int(port)))


def _cannot_listen(address: str, error: OSError) -> Problem:
    cause = describe(error).partition(" (while")[0]
    port = address.rpartition(":")[2]
    seen = f"metrics are not served: cannot listen on {address}: {cause}"
    fix = (
        f"Find the process that has the port with `ss -ltnp sport :{port}`. It is often the old "
        "exporter. Stop it, or give gpunode's metrics another port."
    )
    return Problem(problem_ids.METRICS_CANNOT_LISTEN, Severity.WARNING, seen, fix)
