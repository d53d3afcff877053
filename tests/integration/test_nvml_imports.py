"""The NVML worker's start is not delayed by imports, in the worker or in the agent."""

import sys

from helpers.agent import ENVIRONMENT
from lab.support import run


def test_the_worker_does_not_import_modules_that_only_the_agent_needs():
    code = "import sys, gpunode.vendors.nvidia.worker.session; print(*sys.modules)"
    loaded = run(sys.executable, "-c", code, env=ENVIRONMENT).stdout.split()

    assert "pynvml" in loaded
    assert {"asyncio", "gpunode.model"}.isdisjoint(loaded)


def test_the_agent_can_start_the_worker_before_its_own_slow_imports():
    code = "import sys, gpunode.cli.machine, gpunode.daemon.agent; print(*sys.modules)"
    loaded = run(sys.executable, "-c", code, env=ENVIRONMENT).stdout.split()

    assert "gpunode.vendors.nvidia.nvml.reader" in loaded
    assert {"grpclib", "google.protobuf", "httpx", "prometheus_client"}.isdisjoint(loaded)
