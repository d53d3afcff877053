"""The status as Prometheus text."""

import socket
from collections.abc import Iterator, Mapping

from prometheus_client.exposition import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from gpunode import __version__
from gpunode.model import DriverState, Sample, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
HELP = {
    "gpunode_build_info": "Always 1, with the agent's version.",
    "gpunode_simulated": "1 if the GPUs are simulated.",
    "gpunode_driver_ready": "1 if the vendor's driver answers.",
    "gpunode_gpus_present": "GPUs that the agent lists, healthy or not.",
    "gpunode_gpus_healthy": "GPUs that may take new pods.",
    "gpunode_gpu_healthy": "1 if this GPU may take new pods.",
    "gpunode_kubelet_connected": "1 if kubelet is watching the resource.",
    "gpunode_node_labels_published": "1 if the last attempt to label the Node succeeded.",
    "gpunode_problem": "1 for each kind of problem that `gpunode status` shows.",
}


def render(status: Status) -> bytes:
    return generate_latest(_StatusCollector(status))


class _StatusCollector(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for sample in (*_own_samples(self._status), *_vendor_samples(self._status)):
            if sample.name not in families:
                families[sample.name] = Metric(sample.name, sample.help, "gauge")
            families[sample.name].add_sample(sample.name, dict(sample.labels), sample.value)
        return iter(families.values())


def _own_samples(status: Status) -> Iterator[Sample]:
    def gauge(name: str, value: float, **labels: str) -> Sample:
        return Sample(name, HELP[name], labels, value)

    snapshot = status.snapshot
    yield gauge("gpunode_build_info", 1, version=__version__)
    yield gauge("gpunode_simulated", snapshot.simulated)
    for inventory in snapshot.inventories:
        vendor = inventory.vendor
        is_ready = inventory.driver.state is DriverState.READY
        yield gauge("gpunode_driver_ready", is_ready, vendor=vendor)
        yield gauge("gpunode_gpus_present", len(inventory.gpus), vendor=vendor)
        yield gauge("gpunode_gpus_healthy", inventory.healthy_count, vendor=vendor)
        for gpu in inventory.gpus:
            identity = {"vendor": vendor, "gpu": str(gpu.index), "uuid": gpu.id}
            yield gauge("gpunode_gpu_healthy", gpu.healthy, **identity)
    for resource in snapshot.resources:
        is_connected = resource in status.connected_resources
        yield gauge("gpunode_kubelet_connected", is_connected, resource=resource)
    yield gauge("gpunode_node_labels_published", status.labels_published)
    for problem_id, severity in sorted({(each.id, each.severity) for each in status.problems}):
        yield gauge("gpunode_problem", 1, id=problem_id, severity=severity.value)


def _vendor_samples(status: Status) -> Iterator[Sample]:
    host_labels: Mapping[str, str] = {
        "Hostname": status.node_name or socket.gethostname(),
        **({"simulated": "true"} if status.snapshot.simulated else {}),
    }
    for gpu in status.snapshot.gpus:
        for sample in gpu.samples:
            yield Sample(sample.name, sample.help, {**sample.labels, **host_labels}, sample.value)
