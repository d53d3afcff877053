"""Reading an exposition."""

from prometheus_client.parser import text_string_to_metric_families

from gpunode.cli.machine import real_vendors
from gpunode.config.metrics import MetricsConfig
from gpunode.exporter.exposition import Exposition
from gpunode.util.root import Root
from helpers.clock import ManualClock


class Series:
    def __init__(self, text):
        self.text = text
        # Without their types, or the parser would rename DCGM's counters.
        lines = "".join(line for line in text.splitlines(True) if not line.startswith("# "))
        families = text_string_to_metric_families(lines)
        self.samples = [sample for family in families for sample in family.samples]
        keys = [(each.name, *sorted(each.labels.items())) for each in self.samples]
        assert len(set(keys)) == len(keys), "Prometheus refuses a series that is there twice"

    def names(self, prefix):
        return {each.name for each in self.samples if each.name.startswith(prefix)}

    def all(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def one(self, name, **labels):
        [sample] = self.all(name, **labels)
        return sample

    def value(self, name, **labels):
        return self.one(name, **labels).value


def scrape(status, clock=None, **config):
    dialects = {vendor.name: vendor.metrics.samples for vendor in real_vendors(Root())}
    exposition = Exposition(dialects, clock or ManualClock())
    return Series(exposition.render(status, MetricsConfig(**config)).decode())
