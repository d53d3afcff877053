"""Disrupts the agent repeatedly, while pods are admitted and metrics are scraped.

By default each kind of disruption happens twice. `make soak` sets SOAK_SECONDS for a longer run,
and SOAK_SEED chooses the order.
"""

import contextlib
import json
import os
import random
import threading
import time
from collections import Counter
from pathlib import Path

import grpc
import httpx
import pytest

from gpunode.daemon.control.client import AgentUnreachableError
from helpers.agent import Agent
from helpers.disruptions import TIMEOUT, Disruptions
from helpers.hosts import profile
from helpers.processes import mebibytes
from lab.support import wait_for

pytestmark = pytest.mark.slow
SECONDS = int(os.environ.get("SOAK_SECONDS", 0))
SEED = int(os.environ.get("SOAK_SEED", 1))
KINDS = (
    *("kubelet_restart", "worker_killed", "gpu_failing", "nvml_failing", "reloads", "api_outage"),
    *("full_disk", "no_descriptors", "clock_jump"),
)
*HEALTHY, BROKEN = (gpu.identity.uuid for gpu in profile("h100x8").gpus)
MAX_GROWTH = {"MiB": 3, "descriptors": 3, "threads": 2, "children": 0}


class Workload(threading.Thread):
    """Acts as a running job on the first GPU, as new pods, and as Prometheus."""

    def __init__(self, agent, kubelet):
        super().__init__(daemon=True)
        self.agent, self.kubelet = agent, kubelet
        self.counts, self.failures, self.done = Counter(), [], threading.Event()

    def run(self):
        while not self.done.wait(0.05):
            try:
                self._check_the_jobs_paths()
                self._admit()
                self._scrape()
            except Exception as error:
                self.failures.append(repr(error))

    def _check_the_jobs_paths(self):
        spec = self.agent.root / "run/cdi/k8s.device-plugin.nvidia.com-gpu.json"
        names = [device["name"] for device in json.loads(spec.read_text())["devices"]]
        if HEALTHY[0] not in names or not [
            *(self.agent.root / "dev/gpunode/nvidia" / HEALTHY[0]).iterdir()
        ]:
            self.failures.append("the job could not restart")

    def _admit(self):
        if (session := self.kubelet.session_of("gpu")) and len(healthy := session.healthy) > 1:
            try:
                # The preferred list is short if a GPU has just failed. Kubelet then adds others.
                chosen = [*dict.fromkeys(session.prefer(healthy, 2) + healthy)][:2]
                assert session.allocate(chosen)[0].devices
                self.counts["admitted"] += 1
            except ValueError:  # Kubelet has closed the channel.
                pass
            except grpc.RpcError as error:
                if error.code() in (grpc.StatusCode.INTERNAL, grpc.StatusCode.INVALID_ARGUMENT):
                    raise
                self.counts["interrupted by a disruption"] += 1

    def _scrape(self):
        with contextlib.suppress(AgentUnreachableError, httpx.TransportError):
            if address := self.agent.status()["metrics"]["address"]:
                httpx.get(
                    f"http://{address}/metrics", trust_env=False, verify=False
                ).raise_for_status()
                self.counts["scraped"] += 1


def usage(agent):
    """Returns the lowest of several measurements, since a scrape or an API call may be running."""

    def measure():
        time.sleep(0.1)
        pid = agent.process.pid
        counts = (len([*Path(f"/proc/{pid}/{name}").iterdir()]) for name in ("fd", "task"))
        return mebibytes([pid], "Rss"), *counts, len(agent.children)

    return dict(
        zip(MAX_GROWTH, map(min, zip(*(measure() for _ in range(20)), strict=True)), strict=True)
    )


@pytest.fixture
def soak_agent(root):
    agent = Agent(root)
    yield agent
    agent.stop()
    print(agent.log[-20_000:])


@pytest.mark.timeout(600 + SECONDS)
def test_disruptions_harm_no_job_and_leak_nothing(soak_agent, kubelet, node):
    agent, rng = soak_agent, random.Random(SEED)
    disruptions = Disruptions(agent, kubelet, node.cluster, rng, dict(enumerate(HEALTHY)))
    node.join().register()
    kubelet.start()
    kubelet.run_pod("team/job", "nvidia.com/gpu", HEALTHY[:1])
    disruptions.start_agent()
    agent.host.raise_xid(7, 48)
    disruptions.wait_for_healthy(HEALTHY)
    lists_before = {
        id(device_list) for session in kubelet.sessions for device_list in session.lists
    }
    (workload := Workload(agent, kubelet)).start()

    def has_recovered():
        # A GPU that keeps failing stays withdrawn, as it should, until it is released.
        with contextlib.suppress(AgentUnreachableError):
            status = agent.status()
            if flapping := [gpu["id"] for gpu in status["gpus"] if gpu["fault"] == "gpu.flapping"]:
                agent.ask("release", gpus=flapping, reason="a soak")
            return [problem["id"] for problem in status["problems"]] == ["xid.48"]

    def disrupt(kinds, seconds):
        deadline = time.monotonic() + seconds
        while True:
            for kind in rng.sample(kinds, len(kinds)):
                print(f"{time.strftime('%T')} {kind}")
                with getattr(disruptions, kind)():
                    time.sleep(rng.uniform(0.5, 2))
                wait_for(f"the end of {kind}", has_recovered, TIMEOUT, 0.2)
                disruptions.wait_for_healthy(HEALTHY)
                workload.counts[kind] += 1
            print(f"{mebibytes([agent.process.pid], 'Rss'):.1f} MiB")
            if time.monotonic() > deadline:
                return

    try:
        # Killing the agent would hide a leak, so only the first phase does it. The second phase
        # fills the history and the caches.
        disrupt([*KINDS, "agent_killed"] if SECONDS else ["agent_killed"], SECONDS * 0.25)
        disrupt(KINDS, SECONDS * 0.25)
        before = usage(agent)
        disrupt(KINDS, SECONDS * 0.45)
        after = usage(agent)
    finally:
        workload.done.set()
        workload.join(60)

    print(f"{dict(workload.counts)}\nbefore: {before}\nafter:  {after}")
    assert (
        Counter(workload.failures),
        bool(workload.counts["admitted"] and workload.counts["scraped"]),
    ) == (
        {},
        True,
    )
    lists = (
        device_list
        for session in kubelet.sessions
        for device_list in session.lists
        if id(device_list) not in lists_before
    )
    assert not any(
        device.id == BROKEN and device.health == "Healthy"
        for device_list in lists
        for device in device_list
    )
    assert {
        key: after[key] for key, most in MAX_GROWTH.items() if after[key] - before[key] > most
    } == {}
    assert node.wait_for_condition("True")["reason"] == "Xid48"
