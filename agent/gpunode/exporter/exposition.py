"""The status as Prometheus text."""

import socket
from collections.abc import Iterator, Mapping

from prometheus_client.exposition import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from gpunode import __version__
from gpunode.model import DriverState, Gpu, Sample, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
HELP = {
    "gpunode_build_info": "Always 1, with the agent's version.",
    "gpunode_simulated": "1 if the GPUs are simulated.",
    "gpunode_driver_ready": "1 if the vendor's driver answers.",
    "gpunode_gpus_present": "GPUs that the agent lists, healthy or not.",
    "gpunode_gpus_healthy": "GPUs that may take new pods.",
    "gpunode_gpu_healthy": "1 if this GPU may take new pods.",
    "gpunode_gpu_verdict": "1 for each fault or warning that stands against this GPU.",
    "gpunode_gpu_events_total": "Events of this GPU, such as Xids, over restarts and reboots.",
    "gpunode_maintenance": "1 while the agent is paused.",
    "gpunode_allocations_total": "Allocations that kubelet asked for, by their outcome.",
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
                name = sample.name.removesuffix("_total")
                kind = "gauge" if name == sample.name else "counter"
                families[sample.name] = Metric(name, sample.help, kind)
            families[sample.name].add_sample(sample.name, dict(sample.labels), sample.value)
        return iter(families.values())


def _own(name: str, value: float, **labels: str) -> Sample:
    return Sample(name, HELP[name], labels, value)


def _own_samples(status: Status) -> Iterator[Sample]:
    snapshot = status.snapshot
    yield _own("gpunode_build_info", 1, version=__version__)
    yield _own("gpunode_simulated", snapshot.simulated)
    for inventory in snapshot.inventories:
        vendor = inventory.vendor
        is_ready = inventory.driver.state is DriverState.READY
        yield _own("gpunode_driver_ready", is_ready, vendor=vendor)
        yield _own("gpunode_gpus_present", len(inventory.gpus), vendor=vendor)
        yield _own("gpunode_gpus_healthy", inventory.healthy_count, vendor=vendor)
        for gpu in inventory.gpus:
            yield from _health_samples(vendor, gpu)
    yield _own("gpunode_maintenance", snapshot.maintenance is not None)
    for resource in snapshot.resources:
        is_connected = resource in status.connected_resources
        yield _own("gpunode_kubelet_connected", is_connected, resource=resource)
        for outcome in ("granted", "refused", "failed"):
            count = status.allocations.get((resource, outcome), 0)
            yield _own("gpunode_allocations_total", count, resource=resource, outcome=outcome)
    yield _own("gpunode_node_labels_published", status.labels_published)
    for problem_id, severity in sorted({(each.id, each.severity) for each in status.problems}):
        yield _own("gpunode_problem", 1, id=problem_id, severity=severity.value)


def _health_samples(vendor: str, gpu: Gpu) -> Iterator[Sample]:
    identity = {"vendor": vendor, "gpu": str(gpu.index), "uuid": gpu.id}
    yield _own("gpunode_gpu_healthy", gpu.healthy, **identity)
    for code, verdict in {each.problem.id: each for each in gpu.verdicts}.items():
        judgement = {
            "blame": verdict.blame.value,
            "action": verdict.action.value,
            "withdrawal": verdict.withdrawal.value,
        }
        yield _own("gpunode_gpu_verdict", 1, **identity, code=code, **judgement)
    for code, count in gpu.event_counts.items():
        yield _own("gpunode_gpu_events_total", count, **identity, code=code)


def _vendor_samples(status: Status) -> Iterator[Sample]:
    host_labels: Mapping[str, str] = {
        "Hostname": status.node_name or socket.gethostname(),
        **({"simulated": "true"} if status.snapshot.simulated else {}),
    }
    for gpu in status.snapshot.gpus:
        for sample in gpu.samples:
            yield Sample(sample.name, sample.help, {**sample.labels, **host_labels}, sample.value)
