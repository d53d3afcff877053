"""Keeps the metrics port open, as far as the configuration and the host allow."""

import asyncio
import importlib
import socket
from functools import partial

from gpunode.base.board import Board
from gpunode.base.clock import Clock
from gpunode.base.errors import describe
from gpunode.base.latest import Latest
from gpunode.base.servers import Connections
from gpunode.base.tasks import first_of, in_thread
from gpunode.config.settings import Config, MetricsConfig
from gpunode.model import Problem, Severity

RETRY_INTERVAL = 2
MAX_CONNECTIONS = 64
REQUEST_DEADLINE = 10


class Exporter:
    def __init__(self, configs: Latest[Config], board: Board, clock: Clock) -> None:
        self._configs = configs
        self._board = board
        self._clock = clock
        self._is_loaded = False
        self._connections = Connections(self._answer, clock, MAX_CONNECTIONS, REQUEST_DEADLINE)

    async def run(self) -> None:
        while True:
            config = self._configs.value.metrics
            reconfigured = self._configs.until(partial(_differs, config))
            await first_of(self._serve(config), reconfigured)

    async def _serve(self, config: MetricsConfig) -> None:
        forever = asyncio.Event().wait
        if not config.enabled:
            self._board.report("metrics")
            await forever()
        listener = await self._listen(config.listen)
        server = await asyncio.start_server(self._connections.accept, sock=listener)
        try:
            host, port = config.listen.rpartition(":")[0], listener.getsockname()[1]
            self._board.post(metrics_address=f"{host}:{port}")
            self._board.report("metrics")
            await forever()
        finally:
            server.close()
            self._board.post(metrics_address=None)

    async def _listen(self, address: str) -> socket.socket:
        while True:
            try:
                return _bind(address)
            except OSError as error:
                self._board.report("metrics", _cannot_listen(address, error))
            await self._clock.sleep(RETRY_INTERVAL)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not self._is_loaded:
            # Slow to import, so that waits for the first scrape and stays off the event loop.
            await in_thread(partial(importlib.import_module, "gpunode.exporter.http"))
            self._is_loaded = True
        from gpunode.exporter.http import read_request, respond

        request = await read_request(reader)
        writer.write(respond(request, self._board.value))


def _differs(metrics: MetricsConfig, config: Config) -> bool:
    return config.metrics != metrics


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
        f"Stop what holds it (`ss -ltnp sport :{port}`; often dcgm-exporter) or set metrics.listen."
    )
    return Problem("metrics.cannot_listen", Severity.WARNING, seen, fix)
