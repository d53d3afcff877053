"""Keeps the metrics port open, as far as the configuration and the host allow."""

import asyncio
import importlib
import socket
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

from gpunode.config.metrics import MetricsConfig
from gpunode.config.settings import Config
from gpunode.exporter.audience import Audience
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
# Between two clients. A flood waits in the kernel's queue, and leaves the event loop to kubelet.
ACCEPT_INTERVAL = 0.005
FIRST_PORT, SECOND_PORT, CERTIFICATE = "metrics", "second metrics port", "metrics certificate"


class Exporter:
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
        self._audience = Audience(configs, statuses, clock)
        self._exposition: Exposition | None = None
        self._connections = Connections(self._answer, clock, MAX_CONNECTIONS, REQUEST_DEADLINE)

    async def run(self) -> None:
        while True:
            config = _in_force(self._configs.value)
            reconfigured = self._configs.until(partial(_differs, config))
            try:
                await first_of(self._serve(config), self._audience.review_refusals(), reconfigured)
            finally:
                self._statuses.exporter.set(replace(self._statuses.exporter.value, address=None))
                await self._connections.close()
            for part in (FIRST_PORT, SECOND_PORT, CERTIFICATE):
                self._statuses.set_problems(part)

    async def _serve(self, config: MetricsConfig) -> None:
        if not config.enabled:
            await asyncio.Event().wait()
        certificates = Certificates(self._root, config.tls) if config.tls else None
        ports = {FIRST_PORT: config.listen, SECOND_PORT: config.also_listen}
        await first_of(
            *([self._follow_files(certificates)] if certificates else []),
            *(
                self._listen(part, address, certificates)
                for part, address in ports.items()
                if address
            ),
        )

    async def _follow_files(self, certificates: Certificates) -> None:
        while True:
            self._statuses.set_problems(CERTIFICATE, certificates.refresh())
            await self._clock.sleep(RETRY_INTERVAL)

    async def _listen(self, part: str, address: str, certificates: Certificates | None) -> None:
        while certificates and not certificates.context:
            await self._clock.sleep(RETRY_INTERVAL)
        with await self._bind_when_free(part, address) as listener:
            bound = f"{address.rpartition(':')[0]}:{listener.getsockname()[1]}"
            if part == FIRST_PORT:
                section = self._statuses.exporter
                section.set(replace(section.value, address=bound, uses_tls=bool(certificates)))
            self._statuses.set_problems(part)
            while True:
                client = await next_client(listener, self._clock)
                self._connections.admit(client, certificates.context if certificates else None)
                await self._clock.sleep(ACCEPT_INTERVAL)

    async def _bind_when_free(self, part: str, address: str) -> socket.socket:
        while True:
            try:
                return _bind(address)
            except OSError as error:
                self._statuses.set_problems(part, _cannot_listen(address, error))
            await self._clock.sleep(RETRY_INTERVAL)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not (peer := writer.get_extra_info("peername")):
            return  # The client has reset the connection already.
        if not self._exposition:
            # Slow to import, so that waits for the first scrape and stays off the event loop.
            await in_thread(partial(importlib.import_module, "gpunode.exporter.http"))
        from gpunode.exporter.exposition import Exposition
        from gpunode.exporter.http import read_request, refuse, respond

        self._exposition = self._exposition or Exposition(self._vendor_metrics, self._clock)
        request, client = await read_request(reader), parse_address(peer[0])
        # There is a `peercert` only if the handshake has verified it against `client_ca`.
        if writer.get_extra_info("peercert") or self._audience.includes(client):
            scrape = partial(self._scrape, self._exposition)
            writer.write(respond(request, self._statuses.value, scrape))
            return
        if request:  # A port scan is no scraper.
            self._audience.record_refusal(client)
        writer.write(refuse(request, client))

    def _scrape(self, exposition: "Exposition") -> bytes:
        exporter, checkup = self._statuses.exporter.value, self._statuses.checkup.value
        # Only the checkup waits for a scrape, and only for the first since it last began.
        is_first = exporter.scrapes == checkup.scrapes_at_start
        self._statuses.exporter.set(replace(exporter, scrapes=exporter.scrapes + 1), is_first)
        return exposition.render(self._statuses.value, self._configs.value.metrics)


def _in_force(config: Config) -> MetricsConfig:
    """In shadow mode the port may be the old exporter's."""
    return replace(config.metrics, enabled=False) if config.shadow else config.metrics


def _differs(metrics: MetricsConfig, config: Config) -> bool:
    """In what concerns the ports. The rest applies from the next scrape."""
    ports = attrgetter("enabled", "listen", "also_listen", "tls")
    return ports(_in_force(config)) != ports(metrics)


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
    fix = f"Stop what holds it (`ss -ltnp sport :{port}`; often the old exporter), or move ours."
    return Problem(problem_ids.METRICS_CANNOT_LISTEN, Severity.WARNING, seen, fix)
