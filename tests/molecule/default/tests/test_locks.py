"""The locks and the pause, under the real systemd and the agent's confinement."""

import contextlib

import pytest

from lab.node import eventually

pytestmark = pytest.mark.slow
UNIT = "lab-gpu-change"
# Does what a command that changes the GPUs does, until its unit is stopped.
CHANGE = """
import pathlib, signal, sys
sys.path.insert(0, "/usr/lib/gpunode")
from gpunode.util.root import Root
from gpunode.daemon.pausing import AgentPause
from gpunode.host.locks import host_lock
name = "gpunode mig apply"
with host_lock(Root(), name, print), AgentPause(Root(), name, print).paused():
    pathlib.Path("/run/lab-gpu-change/begun").touch()
    signal.pause()
"""


@contextlib.contextmanager
def changing(node):
    node.vm.write(f"/var/tmp/{UNIT}.py", CHANGE)
    options = f"--unit={UNIT} --collect --property=RuntimeDirectory={UNIT}"
    node.vm.shell(f"systemd-run {options} python3 -B /var/tmp/{UNIT}.py")
    has_begun = f"test -e /run/{UNIT}/begun"
    eventually("the change", lambda: node.vm.shell(has_begun, check=False).returncode == 0)
    yield
    node.vm.shell(f"systemctl stop {UNIT}")


def test_an_agent_that_is_restarted_during_a_change_stays_paused(node):
    with changing(node):
        node.vm.shell("systemctl restart gpunode")
        assert "gpunode mig apply" in node.status()["maintenance"]["reason"]

    node.wait_until_served()


def test_an_agent_that_is_started_during_a_change_waits_and_says_why(node):
    node.vm.shell("systemctl stop gpunode")
    with changing(node):
        node.vm.shell("systemctl start gpunode")
        assert "waiting for gpunode mig apply" in node.unit("gpunode", "StatusText")

    node.wait_until_served()


def test_the_package_has_installed_its_override_for_needrestart(node):
    assert "gpunode-mps" in node.vm.read("/etc/needrestart/conf.d/gpunode.conf")
