"""From version 254 systemctl reports to any NOTIFY_SOCKET, and systemd logs a warning each time."""

import asyncio

import pytest

from gpunode.base.board import Board
from gpunode.base.latest import Latest
from gpunode.base.root import Root
from gpunode.base.tasks import cancel
from gpunode.config.settings import Config
from gpunode.daemon.checkups import Checkups
from gpunode.daemon.preparation import Preparation
from gpunode.hardware.child import Child, ChildError
from gpunode.host import programs
from gpunode.model import Snapshot, Status
from helpers.clock import soon
from lab.support import wait_for


async def run_a_program(root, _clock):
    programs.run(root, "systemctl")


async def prepare(root, clock):
    await Preparation(None, root, clock, is_confined=True).request()


async def check_up(root, clock):
    board = Board(Status(Snapshot(), is_scraped=True))
    task = asyncio.create_task(Checkups(root, True, Latest(Config()), board, clock).run())
    await asyncio.to_thread(wait_for, "the checkup", lambda: "checkup" in board.value.sources)
    await cancel(task)


async def ask_a_worker(_root, clock):
    with pytest.raises(ChildError):
        await Child(["systemctl"], clock).ask("anything", 30)


@pytest.mark.parametrize("start", [run_a_program, prepare, check_up, ask_a_worker])
async def test_no_child_of_the_agent_inherits_it(start, root, clock, monkeypatch):
    (script := root / "usr/bin/systemctl").parent.mkdir(parents=True)
    script.write_text(f'#!/bin/sh\necho "$NOTIFY_SOCKET,$OTHER" >{root}/seen\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent))
    monkeypatch.setenv("NOTIFY_SOCKET", str(root / "notify"))
    monkeypatch.setenv("OTHER", "kept")

    await soon(start(Root(root), clock))

    assert (root / "seen").read_text() == ",kept\n"
