"""The agent as a process: start, stop, reload, and its control socket."""

import contextlib
import json
import os
import shutil
import signal
import socket

import pytest

from gpunode.daemon.control.client import ask_agent
from gpunode.sim.faults import HANG, CallFault
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from helpers.libraries import build_minimal_nvml
from helpers.processes import as_nobody
from lab.support import start_time, wait_for


def test_a_minimal_library_works_through_the_real_loader_without_proc_sys_or_dev(
    agent, kubelet, root
):
    kubelet.start()
    library = build_minimal_nvml(root)
    agent.start(environment={"LD_LIBRARY_PATH": str(library.parent)}, simulate=None)

    session = kubelet.watching()

    assert session.healthy == ["GPU-minimal-0", "GPU-minimal-1"]
    assert session.allocate(["GPU-minimal-1"])[0].devices[-1].host_path.endswith("/GPU-minimal-1")
    assert "nvidia.com/gpu.count=2\n" in agent.cli("labels").stdout
    missing = dict.fromkeys(("driver.no_events", "log.unreadable", "injection.no_cuda"), "warning")
    status = agent.wait_for(
        "warnings",
        lambda s: {problem["id"]: problem["severity"] for problem in s["problems"]} == missing,
    )
    assert status["simulated"] is False
    assert "gpunode_simulated 0" in agent.http().text


def test_an_installed_library_is_used_even_if_the_kernel_shows_no_gpu(agent, kubelet, root):
    (root / "sys/bus/pci/devices").mkdir(parents=True)
    (root / "usr/lib").mkdir(parents=True)
    library = build_minimal_nvml(root / "usr/lib")
    kubelet.start()

    agent.start(environment={"LD_LIBRARY_PATH": str(library.parent)}, simulate=None)

    assert kubelet.watching().healthy == ["GPU-minimal-0", "GPU-minimal-1"]


def test_a_host_with_no_gpu_says_so_and_advertises_nothing(agent, kubelet, root):
    (root / "sys/bus/pci/devices").mkdir(parents=True)
    # This empty library hides a real driver, if this machine has one.
    (root / "libnvidia-ml.so.1").touch()
    kubelet.start()

    agent.start(environment={"LD_LIBRARY_PATH": str(root)}, simulate=None)

    assert agent.status()["drivers"][0]["state"] == "no-hardware"
    assert agent.cli("status").returncode == 1
    assert kubelet.sessions == []


def test_a_simulation_is_marked_everywhere(agent):
    agent.start()
    assert "(simulated GPUs)" in agent.cli("status").stdout
    assert "gpunode/simulated=true" in agent.cli("labels").stdout.splitlines()
    assert "gpunode_simulated 1" in agent.http().text


@pytest.mark.parametrize(
    ("vendor", "pci_class"), [("0x10de", "0x030200"), ("0x1002", "0x120000")], ids=["nvidia", "amd"]
)
def test_a_host_with_a_real_gpu_refuses_to_simulate(agent, root, vendor, pci_class):
    device = root / "sys/bus/pci/devices/0000:01:00.0"
    device.mkdir(parents=True)
    (device / "vendor").write_text(vendor)
    (device / "class").write_text(pci_class)
    agent.configure()

    for command in (["run"], ["config", "check"]):
        done = agent.cli(*command)
        assert (done.returncode, "real GPU at 0000:01:00.0" in done.stderr) == (2, True)


def test_a_second_agent_is_refused_and_harms_nothing(agent):
    done = agent.start().cli("run")
    assert (done.returncode, "another agent" in done.stderr) == (2, True)
    assert len(agent.status()["gpus"]) == 8


def test_a_stop_ends_the_stream_and_leaves_no_socket_or_worker(agent, kubelet, root):
    kubelet.start()
    [worker] = agent.start().children
    session = kubelet.watching()

    agent.stop()

    assert agent.process.returncode == 0
    assert wait_for("the stream to end", lambda: session.ended)
    assert [path.name for path in root.rglob("*.sock")] == ["kubelet.sock"]
    assert start_time(worker) is None


def test_killing_the_agent_ends_its_hung_worker_and_it_can_start_again(agent, kubelet):
    kubelet.start()
    [worker] = agent.start().children
    session = kubelet.watching()
    agent.inject(CallFault(HANG))
    os.kill(worker, signal.SIGSTOP)

    agent.process.kill()

    wait_for("the worker to end", lambda: start_time(worker) is None)
    agent.inject()
    agent.start()
    assert kubelet.watching(session).lists[0] == session.lists[0]


def test_reload_applies_a_valid_file_and_rejects_an_invalid_one(agent, kubelet):
    kubelet.start()
    agent.start()
    session = kubelet.watching()

    agent.config_file.write_text("metrics:\n  enabeld: false\n")
    refused = agent.cli("config", "reload")
    assert refused.returncode == 2
    assert "config.yaml:2: metrics.enabeld" in refused.stderr
    assert agent.wait_for_problem("config.rejected")
    assert agent.http().status_code == 200

    agent.configure(metrics={"enabled": False})
    assert agent.cli("config", "reload", "--dry-run").stdout == "would change: metrics\n"
    assert agent.status()["metrics"]["address"]
    agent.process.send_signal(signal.SIGHUP)
    agent.wait_for("the port to close", lambda status: not status["metrics"]["address"])
    assert agent.wait_until_ok()
    assert kubelet.sessions == [session]


def test_a_change_that_needs_a_restart_is_reported(agent):
    agent.start().configure(simulate="t4")
    assert agent.cli("config", "reload").returncode == 1
    assert agent.wait_for_problem("config.restart_needed")


def connect(root):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(str(root / "run/gpunode/control.sock"))
    return connection


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_another_user_may_read_but_neither_change_nor_crowd_out_root(agent, root):
    root.chmod(0o755)
    agent.start().configure(metrics={"enabled": False})

    with connect(root) as root_connection, contextlib.ExitStack() as idle:
        with as_nobody():
            for _ in range(80):
                idle.enter_context(connect(root))
            assert ask_agent(Root(root), "labels")["nvidia.com/gpu.count"] == "8"
            assert ask_agent(Root(root), "explain", gpu="0")["state"] == "healthy"
            for command in ("reload", "preview-reload", "quarantine", "release", "pause", "resume"):
                with pytest.raises(GpunodeError, match="only root"):
                    ask_agent(Root(root), command)

        root_connection.sendall(b'{"command": "status"}\n')
        assert json.load(root_connection.makefile())["result"]["metrics"]["address"]


def test_an_invalid_request_on_the_control_socket_gets_an_error(agent, root):
    agent.start()
    for request in (
        b"\xff\n",
        b"[]\n",
        b'{"command": {}}\n',
        b'{"command": "release", "gpus": 3}\n',
        b"[" * 4000 + b"\n",
        b"x" * 20_000,
    ):
        with connect(root) as connection:
            connection.sendall(request)
            assert (
                "does not know that request"
                in json.loads(connection.makefile().readline())["error"]
            )


def test_the_control_socket_comes_back_with_its_directory(agent, root):
    library = build_minimal_nvml(root)
    agent.start(environment={"LD_LIBRARY_PATH": str(library.parent)}, simulate=None)
    shutil.rmtree(root / "run/gpunode")
    assert agent.wait_for("an answer", lambda status: status["gpus"])


def test_the_debug_level_shows_what_kubelet_is_told(agent, kubelet):
    kubelet.start()
    agent.start(log_level="debug")
    assert wait_for("the message", lambda: "DEBUG sent kubelet" in agent.log)
