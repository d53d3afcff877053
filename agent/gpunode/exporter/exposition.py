"""Builds the response to a scrape from the agent's status."""

import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain

from gpunode.config.metrics import MetricsConfig
from gpunode.exporter.agent_series import agent_series
from gpunode.exporter.catalogue import ADMISSION
from gpunode.exporter.gpu_series import gpu_series, resource_series
from gpunode.exporter.text import histogram_text, series_text
from gpunode.model import Inventory, Readings, Samples, ScrapeContext, Status
from gpunode.util.clock import Clock

# Older readings are left out. This is the longest poll interval plus a poll's timeout.
MAX_READING_AGE = 26

# For each vendor, the pure function that returns the series of that vendor's own exporter.
VendorMetrics = Mapping[str, Callable[[Inventory, MetricsConfig, ScrapeContext], Iterable[Samples]]]


class Exposition:
    """Renders the metrics. The GPUs' series are cached, so that frequent scrapes are cheap."""

    def __init__(self, vendor_metrics: VendorMetrics, clock: Clock) -> None:
        self._vendor_metrics = vendor_metrics
        self._clock = clock
        self._inputs: object = None
        self._gpu_text = b""

    def render(self, status: Status, config: MetricsConfig) -> bytes:
        hostname, now = status.node.name or socket.gethostname(), self._clock.now()
        stale = {
            name
            for name, source in status.sources.items()
            if source.read_at is not None and now - source.read_at > MAX_READING_AGE
        }
        scrape_inputs = status.allocations, status.connected_resources, hostname, stale
        # `status.sources` changes with each poll, which also refreshes time-dependent series.
        inputs = status.sources, status.snapshot, config, *scrape_inputs
        if inputs != self._inputs:
            history, wall_time = status.snapshot.history, self._clock.wall_time()
            scrape = ScrapeContext(
                hostname, status.allocations_by_hardware_id(), history, wall_time
            )
            series = chain(
                resource_series(status), self._vendor_series(status, config, scrape, stale)
            )
            self._gpu_text, self._inputs = series_text(series), inputs
        agent_text = series_text(agent_series(status, hostname, now))
        return b"".join(
            [agent_text, histogram_text(ADMISSION, status.allocate_stats.durations), self._gpu_text]
        )

    def _vendor_series(
        self, status: Status, config: MetricsConfig, scrape: ScrapeContext, stale: set[str]
    ) -> Iterator[Samples]:
        """Yields each vendor's GPUs, under gpunode's metric names and then under the vendor's."""
        extra_labels = {"simulated": "true"} if status.snapshot.simulated else {}
        for polled in status.snapshot.inventories:
            inventory = _without_readings(polled) if polled.vendor in stale else polled
            yield from gpu_series(status, inventory, scrape)
            for group in self._vendor_metrics[inventory.vendor](inventory, config, scrape):
                yield Samples({**group.labels, **extra_labels}, group.values)


def _without_readings(inventory: Inventory) -> Inventory:
    gpus = (
        replace(gpu, readings=Readings(), meters={}, instance_meters={}) for gpu in inventory.gpus
    )
    return replace(inventory, gpus=tuple(gpus))
