"""Times the choice of GPUs, for every size of request. Nothing is cached between requests."""

import statistics
import tempfile
import time
from pathlib import Path

from gpunode.resources.placement.affinity import cached_scores
from gpunode.resources.placement.grouping import cached_best_group
from gpunode.resources.placement.preference import prefer
from helpers.hosts import install_host, resource

ROUNDS = 20
CASES = [
    ("8 GPUs", "h100x8", []),
    ("16 GPUs", "l40sx16", []),
    ("64 partitions", "mi300x-cpx", []),
    ("8 x 100 replicas, spread", "h100x8", [{"replicas": 100}]),
    ("8 x 100 replicas, packed", "h100x8", [{"replicas": 100, "placement": "pack"}]),
]


def milliseconds(advertised, ids, size):
    cached_scores.cache_clear()
    cached_best_group.cache_clear()
    began = time.perf_counter()
    assert len(prefer(advertised, ids, [], size)) == size
    return 1000 * (time.perf_counter() - began)


for name, host, pools in CASES:
    with tempfile.TemporaryDirectory(prefix="gpunode-") as directory:
        inventory = install_host(Path(directory), host)[1]
    advertised = resource(inventory, inventory.resource, pools=pools)
    ids = [device_id for device in advertised.devices for device_id in device.device_ids]
    medians = {
        size: statistics.median(milliseconds(advertised, ids, size) for _ in range(ROUNDS))
        for size in range(1, len(ids) + 1)
    }
    worst = max(medians, key=medians.get)
    print(f"{name}: {medians[4]:.2f} ms for 4, and at worst {medians[worst]:.2f} ms, for {worst}")
