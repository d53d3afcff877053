"""The series about the agent and its host, which are computed at each scrape."""

import os
import resource
from collections.abc import Iterator

from gpunode import __version__
from gpunode.exporter import catalogue as metrics
from gpunode.exporter.catalogue import sample
from gpunode.model import HOLD_OUTCOMES, Headroom, Samples, Status
from gpunode.util.root import Root

OUTCOMES = ("granted", "refused", "failed")


def agent_series(status: Status, hostname: str, now: float) -> Iterator[Samples]:
    """Yields the series. `now` is on the monotonic clock."""
    snapshot, maintenance = status.snapshot, status.snapshot.maintenance
    known = sum(
        max(len(inventory.gpus), len(inventory.host_pci_devices))
        for inventory in snapshot.inventories
    )
    yield sample(metrics.EXPECTED, max(snapshot.expected_gpus, known))
    yield sample(metrics.BUILD_INFO, 1, __version__)
    yield sample(metrics.HOST_INFO, 1, hostname, os.uname().release)
    yield sample(metrics.SIMULATED, snapshot.simulated)
    yield sample(metrics.MAINTENANCE, maintenance is not None)
    yield sample(metrics.MAINTENANCE_END, maintenance.until if maintenance else 0)
    yield sample(metrics.PUBLISHED, status.node.labels_published)
    for name in snapshot.resources:
        yield sample(metrics.CONNECTED, name in status.connected_resources, name)
        for outcome in OUTCOMES:
            count = status.allocate_stats.counts.get((name, outcome), 0)
            yield sample(metrics.ALLOCATIONS, count, name, outcome)
    yield sample(metrics.PROTECTED, status.hold.file is not None)
    yield sample(metrics.LAST_HOLD, status.hold.last_seconds)
    for outcome in HOLD_OUTCOMES:
        yield sample(metrics.HOLDS, status.hold.counts.get(outcome, 0), outcome)
    for name, source in status.sources.items():
        yield sample(metrics.SOURCE_UP, source.is_up, name)
        if source.read_at is not None:
            yield sample(metrics.SOURCE_AGE, round(now - source.read_at, 3), name)
    for labels in sorted({(problem.id, problem.severity.value) for problem in status.problems}):
        yield sample(metrics.PROBLEM, 1, *labels)
    yield from _checkup_series(status)


def _checkup_series(status: Status) -> Iterator[Samples]:
    headroom = [*_own_descriptors()]
    if checkup := status.checkup.result:
        headroom += checkup.headroom
        yield sample(metrics.REBOOT_SAFE, checkup.is_reboot_safe)
        found = {
            (problem.id, problem.stage.value, problem.severity.value)
            for problem in checkup.problems
        }
        for labels in sorted(found):
            yield sample(metrics.FINDING, 1, *labels)
    for usage in headroom:
        yield sample(metrics.LIMIT_USED, usage.used, usage.limit)
        yield sample(metrics.LIMIT_SIZE, usage.size, usage.limit)


def _own_descriptors() -> Iterator[Headroom]:
    """Yields how much of its file descriptor limit the agent uses."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptors := Root().names("/proc/self/fd"):
        yield Headroom("agent_files", len(descriptors), limit)
