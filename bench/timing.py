"""Helpers that the benchmarks share."""

import contextlib
import tempfile
import time
from pathlib import Path

from helpers.agent import Agent
from helpers.kubelet import Kubelet


@contextlib.contextmanager
def agent_and_kubelet(is_kubelet_up=True):
    with tempfile.TemporaryDirectory(prefix="gpunode-", dir="/tmp") as directory:
        agent, kubelet = Agent(Path(directory)), Kubelet(Path(directory))
        try:
            if is_kubelet_up:
                kubelet.start()
            yield agent, kubelet
        finally:
            agent.stop()
            kubelet.stop()


def admission_times(session, seconds):
    """Yields the time of each GetPreferredAllocation and Allocate, for this many seconds."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        started = time.perf_counter()
        session.allocate(session.prefer(session.healthy[1:], 2))
        yield time.perf_counter() - started
        time.sleep(0.02)


def show(what, seconds):
    times = sorted(1000 * duration for duration in seconds)
    p50, p99 = (times[int(share * len(times))] for share in (0.5, 0.99))
    print(
        f"{what:<40} median {p50:5.1f} ms, p99 {p99:5.1f}, worst {times[-1]:5.1f}, of {len(times)}"
    )
