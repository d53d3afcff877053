import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from gpunode.util import worker_client
from gpunode.util.threads import ThreadState, read_threads
from helpers.agent import Agent
from helpers.clock import ManualClock
from helpers.host import Host
from helpers.kubelet import Kubelet
from helpers.rig import Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def root():
    """A scratch host. pytest's own directories are too long for a socket's path."""
    with tempfile.TemporaryDirectory(prefix="gpunode-", dir="/tmp") as directory:
        yield Path(directory)


@pytest.fixture
def clock(monkeypatch):
    """A manual clock. Its deadlines are not extended by this machine's real load."""

    def read_unhindered_threads(pids):
        return {
            tid: ThreadState(thread.state.replace("R", "S"), thread.cpu_seconds)
            for tid, thread in read_threads(pids).items()
        }

    monkeypatch.setattr(worker_client, "read_threads", read_unhindered_threads)
    return ManualClock()


@pytest.fixture
async def rig(root):
    rig = await Rig(root).start()
    yield rig
    await rig.kill()


@pytest.fixture
def agent(root):
    agent = Agent(root)
    yield agent
    agent.stop()
    print(agent.log)
    assert "Traceback" not in agent.log


@pytest.fixture
def kubelet(root):
    kubelet = Kubelet(root)
    yield kubelet
    kubelet.stop()


@pytest.fixture
def recorded():
    """Reads what NVIDIA's own programs answered."""
    if "GPUNODE_SAMPLES" not in os.environ:
        pytest.skip("GPUNODE_SAMPLES is not set")
    replies = Path(os.environ["GPUNODE_SAMPLES"], "nvidia-replies")
    return lambda name: json.loads((replies / f"{name}.json").read_text())


@pytest.fixture
def scratch_host(root):
    return Host(root)
