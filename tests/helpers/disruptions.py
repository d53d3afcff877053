"""Disruptions of a running agent, for the soak test."""

import contextlib
import os
import resource
import signal
import time

from gpunode.sim.faults import CallFault
from helpers.agent import ENVIRONMENT
from lab.support import wait_for

# This shifts the agent's wall clock by a file's modification time, since a test may not set the
# machine's clock.
SHIFTED_CLOCK = """
import pathlib, time
real, file = time.time, pathlib.Path(__file__).with_name("shift")
time.time = lambda: real() + file.stat().st_mtime - 2**31
"""
TIMEOUT = 120


class Disruptions:
    """Each context manager here is one disruption, which lasts as long as its `with` block."""

    def __init__(self, agent, kubelet, cluster, rng, healthy_gpus):
        """`healthy_gpus` has the ID of each GPU that has no fault, by its position."""
        self.agent, self.kubelet, self.cluster = agent, kubelet, cluster
        self.rng, self.healthy_gpus = rng, healthy_gpus
        self.site = agent.root / "site"
        self.site.mkdir()
        (self.site / "sitecustomize.py").write_text(SHIFTED_CLOCK)
        (self.site / "shift").touch()
        self._shift(0)

    def start_agent(self):
        self.agent.start(
            environment={"PYTHONPATH": f"{self.site}:{ENVIRONMENT['PYTHONPATH']}"},
            node={"enabled": True},
        )

    def wait_for_healthy(self, ids):
        def listed():
            session = self.kubelet.session_of("gpu")
            return session and set(session.healthy) == set(ids)

        wait_for(f"kubelet to have {len(ids)} GPUs", listed, TIMEOUT)

    @contextlib.contextmanager
    def kubelet_restart(self):
        self.kubelet.stop()
        yield
        self.kubelet.start()
        self.kubelet.serve_pods()

    @contextlib.contextmanager
    def agent_killed(self):
        self.agent.kill()
        yield
        self.start_agent()

    @contextlib.contextmanager
    def worker_killed(self):
        for pid in self.agent.children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        yield

    @contextlib.contextmanager
    def gpu_failing(self):
        position = self.rng.choice([*self.healthy_gpus])
        effect = self.rng.choice(["GPU_IS_LOST", "UNKNOWN", "hang"])
        self.agent.inject(CallFault(effect, "nvmlDevice*", position))
        self.wait_for_healthy(
            [gpu_id for index, gpu_id in self.healthy_gpus.items() if index != position]
        )
        yield
        self.agent.inject()

    @contextlib.contextmanager
    def nvml_failing(self):
        self.agent.inject(CallFault(self.rng.choice(["UNKNOWN", "crash", "hang"])))
        self.wait_for_healthy([])
        yield
        self.agent.inject()

    @contextlib.contextmanager
    def reloads(self):
        good = self.agent.config_file.read_text()
        for text in ("pools: [", good):
            self.agent.config_file.write_text(text)
            self.agent.process.send_signal(signal.SIGHUP)
            time.sleep(0.1)
        yield

    @contextlib.contextmanager
    def api_outage(self):
        self.cluster.stop_api_server()
        yield
        self.cluster.start_api_server()

    @contextlib.contextmanager
    def full_disk(self):
        """Makes every write of the agent fail, and raises an Xid that it must record."""
        with self._limited(resource.RLIMIT_FSIZE, 0):
            self.agent.host.raise_xid(0, 13)
            yield

    @contextlib.contextmanager
    def no_descriptors(self):
        with self._limited(resource.RLIMIT_NOFILE, 3):
            yield

    @contextlib.contextmanager
    def clock_jump(self):
        self._shift(self.rng.uniform(-1, 1) * 10**8)
        yield

    @contextlib.contextmanager
    def _limited(self, kind, value):
        usual = resource.prlimit(self.agent.process.pid, kind)
        resource.prlimit(self.agent.process.pid, kind, (value, usual[1]))
        yield
        for pid in (self.agent.process.pid, *self.agent.children):
            with contextlib.suppress(ProcessLookupError):
                resource.prlimit(pid, kind, usual)

    def _shift(self, seconds):
        os.utime(self.site / "shift", (0, 2**31 + seconds))
