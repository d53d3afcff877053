"""Renders and parses the exporter's metrics."""

from prometheus_client.parser import text_string_to_metric_families

from gpunode.config.metrics import MetricsConfig
from gpunode.exporter.exposition import Exposition
from gpunode.util.root import Root
from gpunode.vendors.registry import real_vendors
from helpers.clock import ManualClock


class Series:
    """The samples of one scrape, as prometheus_client parses them."""

    def __init__(self, text):
        self.text = text
        # The types are dropped, because otherwise the parser would rename DCGM's counters.
        lines = "".join(line for line in text.splitlines(True) if not line.startswith("# "))
        families = text_string_to_metric_families(lines)
        self.samples = [sample for family in families for sample in family.samples]
        keys = [(sample.name, *sorted(sample.labels.items())) for sample in self.samples]
        assert len(set(keys)) == len(keys), "Prometheus refuses a series that is listed twice"

    def names(self, prefix):
        return {sample.name for sample in self.samples if sample.name.startswith(prefix)}

    def all(self, name, **labels):
        return [
            sample
            for sample in self.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def one(self, name, **labels):
        [sample] = self.all(name, **labels)
        return sample

    def value(self, name, **labels):
        return self.one(name, **labels).value


def scrape(status, clock=None, **config):
    """Returns the series that the exporter would serve for this status."""
    vendor_metrics = {vendor.name: vendor.metrics.samples for vendor in real_vendors(Root())}
    exposition = Exposition(vendor_metrics, clock or ManualClock())
    return Series(exposition.render(status, MetricsConfig(**config)).decode())
