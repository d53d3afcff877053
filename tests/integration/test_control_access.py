"""Other users and deleted files must neither lock root out nor let a second agent start."""

import contextlib
import fcntl
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from gpunode.daemon.agent_lock import AgentLock
from gpunode.daemon.control.client import AgentUnreachableError, ask_agent, is_agent_running
from gpunode.util.root import Root
from helpers.agent import COMMAND, ENVIRONMENT
from helpers.libraries import build_minimal_nvml
from helpers.processes import NOBODY, as_nobody
from helpers.tools import need_root
from lab.support import run, wait_for

# This script connects as fast as it can, and prints a line after 2000 attempts.
FLOOD = """
import collections, os, socket, sys
path, kind, user = sys.argv[1], sys.argv[2], int(sys.argv[3])
os.setgid(user); os.setuid(user)
idle, tries = collections.deque(maxlen=500), 0
while True:
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    try:
        connection.connect(path)
        if kind == "requests":
            connection.send(b'{"command": "status"}\\n')
        if kind != "connections":
            idle.append(connection)
    except OSError:
        pass
    if (tries := tries + 1) == 2000:
        print("flooding", flush=True)
"""


@pytest.fixture
def unsimulated_agent(agent, root):
    """An agent on a minimal NVML library, since a simulation keeps its GPUs in /run/gpunode."""
    library = build_minimal_nvml(root)
    return agent.start(environment={"LD_LIBRARY_PATH": str(library.parent)}, simulate=None)


@contextlib.contextmanager
def frozen(agent):
    agent.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        agent.process.send_signal(signal.SIGCONT)


def test_root_gets_through_every_kind_of_flood(agent, root):
    need_root()
    root.chmod(0o755)
    agent.start(simulate="t4")
    path = root / "run/gpunode/control.sock"
    with as_nobody(), socket.socket(socket.AF_UNIX) as connection, pytest.raises(PermissionError):
        connection.connect(str(path.with_name("root.sock")))

    for kind in ("connections", "requests", "idle"):
        command = [sys.executable, "-c", FLOOD, path, kind, str(NOBODY)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as flood:
            try:
                wait_for("the flood", lambda: select.select([flood.stdout], [], [], 0)[0])
                assert flood.stdout.readline() == b"flooding\n"
                for _ in range(16):
                    request = {"gpus": ["0"], "reason": "test", "dry_run": True}
                    assert ask_agent(Root(root), "quarantine", **request)["actions"]
            finally:
                flood.kill()


def test_another_user_can_hold_none_of_the_locks(agent, root):
    need_root()
    root.chmod(0o755)
    agent.configure(simulate="t4")
    with contextlib.ExitStack() as held:
        for directory in ("run/gpunode", "var/lib/gpunode"):
            (root / directory).mkdir(parents=True)
        with as_nobody():
            for name in ("etc", "run", "run/gpunode", "var/lib/gpunode"):
                held.callback(os.close, descriptor := os.open(root / name, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)

        agent.start(simulate="t4")

        assert agent.cli("mig", "keep").returncode == 0
    assert [path.stat().st_mode & 0o777 for path in root.rglob("agent.lock")] == [0o600] * 2


@pytest.mark.parametrize("directory", ["run/gpunode", "var/lib/gpunode"])
def test_a_second_agent_is_refused_after_a_directory_is_deleted(unsimulated_agent, root, directory):
    # The agent is frozen, so that it cannot restore any file yet.
    with frozen(unsimulated_agent):
        shutil.rmtree(root / directory)
        assert is_agent_running(Root(root))
        done = run(*COMMAND, "--root", root, "run", env=ENVIRONMENT, check=False, timeout=30)

    assert (done.returncode, f"(pid {unsimulated_agent.process.pid})" in done.stderr) == (
        2,
        True,
    ), done.stderr
    assert unsimulated_agent.status()["gpus"]
    wait_for("both locks", lambda: len([*root.rglob("agent.lock")]) == 2)
    wait_for("both sockets", lambda: len([*root.glob("run/gpunode/*.sock")]) == 2)


def test_an_agent_exits_if_another_took_both_of_its_deleted_locks(unsimulated_agent, root):
    second_agent = AgentLock(Root(root))
    try:
        with frozen(unsimulated_agent):
            for path in [*root.rglob("agent.lock")]:
                path.unlink()
            second_agent.acquire()

        assert unsimulated_agent.process.wait(30) == 2
        assert f"(pid {os.getpid()}) has taken over" in unsimulated_agent.log
        assert len([*root.rglob("agent.lock")]) == 2
    finally:
        second_agent.release()


def test_a_frozen_agent_is_distinguished_from_a_stopped_one(unsimulated_agent, root):
    def doctors_problem_ids():
        findings = json.loads(unsimulated_agent.cli("doctor", "--json", "--timeout=3").stdout)[
            "findings"
        ]
        return {problem["id"] for problem in findings if problem["id"].startswith("agent.")}

    with frozen(unsimulated_agent), contextlib.ExitStack() as waiting:
        for path in [*root.glob("run/gpunode/*.sock")]:
            for _ in range(200):
                connection = waiting.enter_context(socket.socket(socket.AF_UNIX))
                connection.setblocking(False)
                connection.connect_ex(str(path))
        with pytest.raises(AgentUnreachableError, match=r"is running, but.*queue"):
            ask_agent(Root(root), "status", timeout=0.2)
        assert doctors_problem_ids() == {"agent.unresponsive"}

    unsimulated_agent.kill()

    assert not is_agent_running(Root(root))
    with pytest.raises(AgentUnreachableError, match="the agent does not answer"):
        unsimulated_agent.status()
