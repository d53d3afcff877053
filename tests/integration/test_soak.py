"""The agent under one upset after another, while pods are admitted and metrics scraped.

Here each kind comes twice. `make soak` sets SOAK_SECONDS, and SOAK_SEED chooses the order.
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
from helpers.hosts import profile
from helpers.processes import mebibytes
from helpers.soak import PATIENCE, Upsets
from lab.support import wait_for

SECONDS = int(os.environ.get("SOAK_SECONDS", 0))
SEED = int(os.environ.get("SOAK_SEED", 1))
KINDS = (
    *("kubelet_restart", "worker_killed", "gpu_failing", "nvml_failing", "reloads", "api_outage"),
    *("full_disk", "no_descriptors", "clock_jump"),
)
*FIT, BROKEN = (gpu.identity.uuid for gpu in profile("h100x8").gpus)
MAX_GROWTH = {"MiB": 3, "descriptors": 3, "threads": 2, "children": 0}


class Users(threading.Thread):
    """A running job on the first GPU, new pods, and Prometheus."""

    def __init__(self, agent, kubelet):
        super().__init__(daemon=True)
        self.agent, self.kubelet = agent, kubelet
        self.counts, self.harm, self.done = Counter(), [], threading.Event()

    def run(self):
        while not self.done.wait(0.05):
            try:
                self._look_for_the_jobs_paths()
                self._admit()
                self._scrape()
            except Exception as error:
                self.harm.append(repr(error))

    def _look_for_the_jobs_paths(self):
        spec = self.agent.root / "run/cdi/k8s.device-plugin.nvidia.com-gpu.json"
        names = [device["name"] for device in json.loads(spec.read_text())["devices"]]
        if FIT[0] not in names or not [
            *(self.agent.root / "dev/gpunode/nvidia" / FIT[0]).iterdir()
        ]:
            self.harm.append("the job could not restart")

    def _admit(self):
        if (session := self.kubelet.session_of("gpu")) and len(healthy := session.healthy) > 1:
            try:
                # Kubelet fills up a short answer, which it gets when a GPU has just failed.
                chosen = [*dict.fromkeys(session.prefer(healthy, 2) + healthy)][:2]
                assert session.allocate(chosen)[0].devices
                self.counts["admitted"] += 1
            except ValueError:  # Kubelet has closed the channel.
                pass
            except grpc.RpcError as error:
                if error.code() in (grpc.StatusCode.INTERNAL, grpc.StatusCode.INVALID_ARGUMENT):
                    raise
                self.counts["crossed by an upset"] += 1

    def _scrape(self):
        with contextlib.suppress(AgentUnreachableError, httpx.TransportError):
            if address := self.agent.status()["metrics"]["address"]:
                httpx.get(
                    f"http://{address}/metrics", trust_env=False, verify=False
                ).raise_for_status()
                self.counts["scraped"] += 1


def usage(agent):
    """The least of a few looks, since a scrape or a call to the API server may be under way."""

    def look():
        time.sleep(0.1)
        pid = agent.process.pid
        counts = (len([*Path(f"/proc/{pid}/{name}").iterdir()]) for name in ("fd", "task"))
        return mebibytes([pid], "Rss"), *counts, len(agent.children)

    return dict(
        zip(MAX_GROWTH, map(min, zip(*(look() for _ in range(20)), strict=True)), strict=True)
    )


@pytest.fixture
def soaked(root):
    agent = Agent(root)
    yield agent
    agent.stop()
    print(agent.log[-20_000:])


@pytest.mark.timeout(600 + SECONDS)
def test_no_promise_breaks_and_nothing_grows(soaked, kubelet, node):
    agent, chance = soaked, random.Random(SEED)
    upsets = Upsets(agent, kubelet, node.cluster, chance, dict(enumerate(FIT)))
    node.join().register()
    kubelet.start()
    kubelet.run_pod("team/job", "nvidia.com/gpu", FIT[:1])
    upsets.start_agent()
    agent.host.raise_xid(7, 48)
    upsets.expect(FIT)
    lists_before = {id(each) for session in kubelet.sessions for each in session.lists}
    (users := Users(agent, kubelet)).start()

    def is_whole():
        # A GPU that keeps failing is rightly held out until someone vouches for it.
        with contextlib.suppress(AgentUnreachableError):
            status = agent.status()
            if flapping := [gpu["id"] for gpu in status["gpus"] if gpu["fault"] == "gpu.flapping"]:
                agent.ask("release", gpus=flapping, reason="a soak")
            return [problem["id"] for problem in status["problems"]] == ["xid.48"]

    def suffer(kinds, seconds):
        deadline = time.monotonic() + seconds
        while True:
            for kind in chance.sample(kinds, len(kinds)):
                print(f"{time.strftime('%T')} {kind}")
                with getattr(upsets, kind)():
                    time.sleep(chance.uniform(0.5, 2))
                wait_for(f"the end of {kind}", is_whole, PATIENCE, 0.2)
                upsets.expect(FIT)
                users.counts[kind] += 1
            print(f"{mebibytes([agent.process.pid], 'Rss'):.1f} MiB")
            if time.monotonic() > deadline:
                return

    try:
        # A kill would hide a leak, so they end early. Then the history and the caches fill up.
        suffer([*KINDS, "agent_killed"] if SECONDS else ["agent_killed"], SECONDS * 0.25)
        suffer(KINDS, SECONDS * 0.25)
        before = usage(agent)
        suffer(KINDS, SECONDS * 0.45)
        after = usage(agent)
    finally:
        users.done.set()
        users.join(60)

    print(f"{dict(users.counts)}\nbefore: {before}\nafter:  {after}")
    assert (Counter(users.harm), bool(users.counts["admitted"] and users.counts["scraped"])) == (
        {},
        True,
    )
    lists = (each for s in kubelet.sessions for each in s.lists if id(each) not in lists_before)
    assert not any(d.id == BROKEN and d.health == "Healthy" for each in lists for d in each)
    assert {
        key: after[key] for key, most in MAX_GROWTH.items() if after[key] - before[key] > most
    } == {}
    assert node.wait_for_condition("True")["reason"] == "Xid48"
