"""A command that changes a GPU holds the host's lock, and pauses the agent first."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import time
from dataclasses import replace

import pytest

from gpunode.daemon import pausing
from gpunode.daemon.control import client
from gpunode.daemon.pausing import AgentPause
from gpunode.host import locks
from gpunode.sim.faults import CallFault
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from helpers.agent import COMMAND, ENVIRONMENT, Agent
from helpers.apt_host import AptHost
from helpers.processes import WITHOUT_MAIN_THREAD
from lab.repository import Package
from lab.support import wait_for

pytestmark = pytest.mark.slow
LAYOUT = [{"devices": [0], "mig-enabled": True, "mig-devices": {"7g.40gb": 1}}]


@pytest.fixture
def mig_agent(agent):
    """A running agent with two A100s, each of which has two MIG devices."""
    return agent.start(simulate="a100-halves", mig_strategy="mixed")


@pytest.fixture
def pause(root):
    return AgentPause(Root(root), "gpunode mig apply", print)


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(pausing, "RELEASE_SECONDS", 1)
    monkeypatch.setattr(
        pausing, "ask_agent", lambda *args, **kwargs: client.ask_agent(*args, timeout=0.5, **kwargs)
    )


def pause_reason(agent):
    return (agent.status()["maintenance"] or {}).get("reason")


def pause_events(agent):
    events = agent.ask("events")
    return [event["kind"] for event in events if event["kind"] in ("paused", "resumed")]


def write_layout(agent):
    path = agent.root / "layouts.yaml"
    path.write_text(json.dumps({"version": "v1", "mig-configs": {"whole": LAYOUT}}))
    return path


def test_a_change_begins_once_the_workers_have_ended_and_a_failure_ends_the_pause(mig_agent, pause):
    assert mig_agent.children

    with contextlib.suppress(ZeroDivisionError), pause.paused():
        seen = mig_agent.children, [driver["state"] for driver in mig_agent.status()["drivers"]]
        refused = mig_agent.cli("resume").stderr
        prepared = mig_agent.cli("prepare").stdout
        raise ZeroDivisionError

    assert seen == ([], ["paused"])
    assert all(f"mig apply (pid {os.getpid()}) is changing" in text for text in (refused, prepared))
    assert pause_events(mig_agent) == ["paused", "resumed"]


def test_an_operators_pause_from_before_or_during_a_change_continues_after_it(mig_agent, pause):
    with pause.paused():
        mig_agent.ask("pause", seconds=600, reason="during")
    assert pause_reason(mig_agent) == "during"

    with pause.paused():
        assert pause_reason(mig_agent) == "during"
    pause.end_abandoned()
    # A command sends these requests if it read the status just before the operator's pause.
    mig_agent.ask("pause", seconds=600, reason="a command's", if_paused_for="")
    mig_agent.ask("resume", if_paused_for="a command's")

    assert pause_reason(mig_agent) == "during"


def test_no_pause_expires_during_a_change(mig_agent, pause):
    with pause.paused():
        mig_agent.ask("pause", seconds=0.01, reason="short")
        time.sleep(1.5)  # The agent checks the deadline once a second.
        assert (pause_reason(mig_agent), mig_agent.children) == ("short", [])

    mig_agent.wait_for("the pause to expire", lambda status: not status["maintenance"])


def test_the_pause_of_a_killed_command_is_ended_by_the_next(mig_agent, pause):
    abandoned = pausing.REASON.format(command="gpunode driver install", pid=7)
    mig_agent.ask("pause", seconds=600, reason=abandoned)
    pause.end_abandoned()
    assert pause_reason(mig_agent) is None

    mig_agent.ask("pause", seconds=600, reason=abandoned)
    with pause.paused():
        assert f"(pid {os.getpid()})" in pause_reason(mig_agent)
    assert pause_reason(mig_agent) is None


@pytest.mark.parametrize("has_sockets", [True, False])
def test_nothing_is_changed_while_the_agent_is_frozen(
    mig_agent, pause, root, short_timeouts, has_sockets
):
    mig_agent.process.send_signal(signal.SIGSTOP)
    try:
        for path in () if has_sockets else [*root.glob("run/gpunode/*.sock")]:
            path.unlink()
        with pytest.raises(GpunodeError, match="running, but does not answer"), pause.paused():
            pytest.fail("the change was made")
    finally:
        mig_agent.process.send_signal(signal.SIGCONT)

    assert pause_events(mig_agent) == []


def test_mig_apply_waits_for_an_agent_whose_sockets_were_deleted(mig_agent, root):
    mig_agent.process.send_signal(signal.SIGSTOP)
    for path in [*root.glob("run/gpunode/*.sock")]:
        path.unlink()
    command = [*COMMAND, "--root", root, "mig", "apply", write_layout(mig_agent)]

    with subprocess.Popen(command, env=ENVIRONMENT) as process:
        try:
            wait_for("the command", lambda: locks.command_changing_gpus(Root(root)))
            assert not mig_agent.host.faults.divisions
            mig_agent.process.send_signal(signal.SIGCONT)
            assert process.wait(60) == 0
        finally:
            mig_agent.process.send_signal(signal.SIGCONT)
            process.kill()

    assert pause_events(mig_agent) == ["paused", "resumed"]


@pytest.mark.parametrize(
    "worker", [["sleep", "120"], WITHOUT_MAIN_THREAD], ids=["running", "main thread ended"]
)
def test_a_stuck_worker_stops_a_change_that_needs_the_devices_closed(
    agent, pause, monkeypatch, capsys, worker
):
    # No test can make a process unkillable, so the agent gets a child that it never kills.
    wrapper = ["sh", "-c", f'setsid {shlex.join(worker)} & exec "$@"', "sh"]
    agent.start(wrapper=wrapper, simulate="t4").ask("pause", seconds=600, reason="by hand")
    [stuck] = wait_for("the real worker's end", lambda: len(agent.children) == 1 and agent.children)
    monkeypatch.setattr(pausing, "RELEASE_SECONDS", 0.5)
    try:
        with pytest.raises(GpunodeError, match=rf"\(pid {stuck}\) is stuck"), pause.paused():
            pytest.fail("the change was made")
        with pause.paused(needs_closed_devices=False):
            assert f"(pid {stuck}) is stuck" in capsys.readouterr().out
    finally:
        os.kill(stuck, signal.SIGKILL)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_ends_the_pause(mig_agent, root, signal_number):
    hang = CallFault("hang", "nvmlGpuInstanceCreateComputeInstance")
    mig_agent.host.inject(replace(mig_agent.host.faults, calls=(hang,)))
    # A shell starts its background jobs with SIGINT ignored, and nohup does so with SIGHUP.
    command = [
        "env",
        "--default-signal",
        *COMMAND,
        "--root",
        root,
        "mig",
        "apply",
        write_layout(mig_agent),
    ]

    with subprocess.Popen(command, env=ENVIRONMENT) as process:
        try:
            wait_for("the change to begin", lambda: mig_agent.host.faults.divisions)
            process.send_signal(signal_number)
            assert process.wait(60) == 130
        finally:
            process.kill()

    assert pause_events(mig_agent) == ["paused", "resumed"]
    assert not [*root.glob("run/*.lock")]


def test_an_agent_that_starts_during_a_change_waits_for_its_end(agent, pause, root):
    agent.configure(simulate="t4")
    with pause.paused(), (root / "log").open("ab") as log:
        command = [*COMMAND, "--root", root, "run"]
        agent.process = subprocess.Popen(command, env=ENVIRONMENT, stderr=log)
        wait_for(
            "the agent to log that it waits", lambda: "waiting for gpunode mig apply" in agent.log
        )
        assert (agent.children, client.is_agent_running(Root(root))) == ([], False)

    agent.wait_for("its GPU", lambda status: status["gpus"])


def test_an_agent_that_restarts_during_a_change_stays_paused_until_its_end(agent, pause):
    agent.start(simulate="t4")
    with pause.paused():
        agent.kill()
        agent.start(simulate="t4")
        assert (bool(pause_reason(agent)), agent.children) == (True, [])

    assert pause_reason(agent) is None


def test_a_second_command_waits_and_then_names_the_first(root, monkeypatch):
    monkeypatch.setattr(locks, "HOST_LOCK_SECONDS", 0.1)
    messages, first = [], rf"gpunode driver install \(pid {os.getpid()}\)"
    with (
        locks.host_lock(Root(root), "gpunode driver install", messages.append),
        pytest.raises(GpunodeError, match=f"{first} is changing this host"),
        locks.host_lock(Root(root), "gpunode mig apply", messages.append),
    ):
        pytest.fail("both hold the lock")
    assert ["driver install" in message for message in messages] == [True]


def test_a_restore_waits_for_the_lock_and_pauses_a_running_agent(mig_agent, root):
    assert mig_agent.cli("mig", "apply", write_layout(mig_agent)).returncode == 0
    mig_agent.reboot()
    mig_agent.start(simulate="a100-halves", mig_strategy="mixed")
    command, errors = [*COMMAND, "--root", root, "prepare"], root / "errors"

    with contextlib.ExitStack() as lock, errors.open("w") as file:
        lock.enter_context(locks.host_lock(Root(root), "gpunode kernel install", print))
        with subprocess.Popen(command, env=ENVIRONMENT, stderr=file) as process:
            try:
                wait_for("the wait", lambda: "for gpunode kernel install" in errors.read_text())
                assert not mig_agent.host.faults.divisions
                lock.close()
                assert process.wait(60) == 0
            finally:
                process.kill()

    assert mig_agent.host.faults.divisions
    assert pause_events(mig_agent) == ["paused", "resumed"] * 2


@pytest.fixture
def apt_host_and_agent(root):
    """A host with the real apt, and an agent on it."""
    host = AptHost(root)
    agent = Agent(host.root)
    try:
        yield host, agent.start(simulate="t4")
    finally:
        agent.stop()


def test_a_driver_install_pauses_the_agent_and_finishes_despite_a_signal(apt_host_and_agent):
    host, agent = apt_host_and_agent
    status = shlex.join([*COMMAND, "--root", str(host.root), "status", "--json"])
    script = f"kill -TERM $PPID; {status} >{host.root}/status.json; touch {host.root}/boot/initrd*"
    host.write_program("update-initramfs", script, "usr/sbin")
    options = ["--version=550", f"--repository=file:{host.repository} ./"]
    assert agent.cli("driver", "install", *options, "--download-only").returncode < 2
    assert pause_events(agent) == []

    done = agent.cli("driver", "install", *options)

    assert done.returncode == 130, done.stderr
    assert "gpunode driver install" in json.loads(host.read("status.json"))["maintenance"]["reason"]
    assert "nvidia-kernel-dkms" in host.held()
    # Neither a second run nor the toolkit changes the driver.
    assert agent.cli("driver", "install", *options, "--toolkit-version=1.17").returncode < 2
    assert "nvidia-container-toolkit" in host.installed()
    assert pause_events(agent) == ["paused", "resumed"]


def test_installing_amds_driver_pauses_the_agent(apt_host_and_agent):
    host, agent = apt_host_and_agent
    host.publish(Package("amdgpu-own", "1.0-1"))
    host.add_repository_to_sources()

    assert host.driver_install("--json", "--amd-package", "amdgpu-own").report["changed"]

    assert pause_events(agent) == ["paused", "resumed"]
