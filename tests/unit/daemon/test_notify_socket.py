"""The agent's children must not inherit NOTIFY_SOCKET.

From version 254, systemctl reports to that socket, and systemd logs a warning each time.
"""

import asyncio

import pytest

from gpunode.config.settings import Config
from gpunode.daemon.checkups import Checkups
from gpunode.daemon.preparation import Preparation
from gpunode.host import programs
from gpunode.model import ExporterStatus, Snapshot, Status
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import cancel
from gpunode.util.watchable import Watchable
from gpunode.util.worker_client import WorkerError, WorkerProcess
from helpers.clock import soon
from lab.support import wait_for


async def run_a_program(root, _clock):
    programs.run(root, "systemctl")


async def prepare(root, clock):
    await Preparation(None, root, clock, is_confined=True).request()


async def run_a_checkup(root, clock):
    statuses = StatusStore(Status(Snapshot(), exporter=ExporterStatus(scrapes=1)))
    task = asyncio.create_task(Checkups(root, True, Watchable(Config()), statuses, clock).run())
    await asyncio.to_thread(wait_for, "the checkup", lambda: "checkup" in statuses.value.sources)
    await cancel(task)


async def ask_a_worker(_root, clock):
    with pytest.raises(WorkerError):
        await WorkerProcess(["systemctl"], clock).ask("anything", 30)


@pytest.mark.parametrize("start", [run_a_program, prepare, run_a_checkup, ask_a_worker])
async def test_no_child_of_the_agent_inherits_the_notify_socket(start, root, clock, monkeypatch):
    (script := root / "usr/bin/systemctl").parent.mkdir(parents=True)
    script.write_text(f'#!/bin/sh\necho "$NOTIFY_SOCKET,$OTHER" >{root}/seen\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent))
    monkeypatch.setenv("NOTIFY_SOCKET", str(root / "notify"))
    monkeypatch.setenv("OTHER", "kept")

    await soon(start(Root(root), clock))

    assert (root / "seen").read_text() == ",kept\n"
