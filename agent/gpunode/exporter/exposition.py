"""The status as the answer to a scrape."""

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

# The longest poll interval, and the time in which a source gives up on a poll.
MAX_READING_AGE = 26

# By vendor: the pure function that gives its own exporter's series.
VendorMetrics = Mapping[str, Callable[[Inventory, MetricsConfig, ScrapeContext], Iterable[Samples]]]


class Exposition:
    """Keeps the bulk of its text until that changes, so that more scrapes cost little more."""

    def __init__(self, vendor_metrics: VendorMetrics, clock: Clock) -> None:
        self._vendor_metrics = vendor_metrics
        self._clock = clock
        self._inputs: object = None
        self._bulk = b""

    def render(self, status: Status, config: MetricsConfig) -> bytes:
        hostname, now = status.node.name or socket.gethostname(), self._clock.now()
        stale = {
            name
            for name, source in status.sources.items()
            if source.read_at is not None and now - source.read_at > MAX_READING_AGE
        }
        scrape_inputs = status.allocations, status.connected_resources, hostname, stale
        # The sources change with each poll, which renews what depends on the time.
        inputs = status.sources, status.snapshot, config, *scrape_inputs
        if inputs != self._inputs:
            history, wall_time = status.snapshot.history, self._clock.wall_time()
            scrape = ScrapeContext(
                hostname, status.allocations_by_hardware_id(), history, wall_time
            )
            series = chain(resource_series(status), self._of_gpus(status, config, scrape, stale))
            self._bulk, self._inputs = series_text(series), inputs
        of_agent = series_text(agent_series(status, hostname, now))
        return b"".join(
            [of_agent, histogram_text(ADMISSION, status.allocate_stats.durations), self._bulk]
        )

    def _of_gpus(
        self, status: Status, config: MetricsConfig, scrape: ScrapeContext, stale: set[str]
    ) -> Iterator[Samples]:
        mark = {"simulated": "true"} if status.snapshot.simulated else {}
        for each in status.snapshot.inventories:
            inventory = _without_readings(each) if each.vendor in stale else each
            yield from gpu_series(status, inventory, scrape)
            for group in self._vendor_metrics[inventory.vendor](inventory, config, scrape):
                yield Samples({**group.labels, **mark}, group.values)


def _without_readings(inventory: Inventory) -> Inventory:
    gpus = (replace(g, readings=Readings(), meters={}, instance_meters={}) for g in inventory.gpus)
    return replace(inventory, gpus=tuple(gpus))
