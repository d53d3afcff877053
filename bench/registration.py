"""Times registration at boot: from kubelet's socket to the last resource's first device list.

See docs/internals/performance.md.
"""

import tempfile
import time
from pathlib import Path

from timing import agent_and_kubelet, show

from helpers.node import Node
from lab.cluster import Cluster

ROUNDS = 15


def first_registration(resources, cluster, authority):
    names = [f"pool-{number}" for number in range(resources)]
    with agent_and_kubelet(is_kubelet_up=False) as (agent, kubelet):
        kubelet.directory.mkdir(parents=True)
        Node(agent.root, cluster, authority).join().register()
        pools = [{"count": 8 // resources, "resource": name} for name in names]
        agent.start(pools=pools, node={}, poll_interval_seconds=5)
        # Kubelet takes longer than this to start, so at boot the agent is idle by then.
        time.sleep(2)
        started = time.perf_counter()
        kubelet.start()
        kubelet.wait_for_healthy(dict.fromkeys(names, 8 // resources))
        return max(kubelet.session_of(name).listed_at for name in names) - started


with tempfile.TemporaryDirectory(prefix="gpunode-") as scratch:
    cluster = Cluster(Path(scratch, "cluster"))
    try:
        authority = cluster.start()
        for resources in (1, 4):
            times = [first_registration(resources, cluster, authority) for _ in range(ROUNDS)]
            show(f"Resources: {resources}", times)
    finally:
        cluster.stop()
