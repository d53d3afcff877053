"""How many Events are sent, and when. The API server's side is in integration/test_node.py."""

import asyncio

import pytest

from gpunode.model import NodeStatus
from gpunode.node import event_recorder
from gpunode.node.event_recorder import BURST, REPEAT_INTERVAL, RETRY_INTERVAL, SECONDS_PER_EVENT
from gpunode.util.errors import GpunodeError
from gpunode.util.tasks import cancel


class Server(list):
    is_down = False

    def record(self, _root, _config, events):
        if self.is_down:
            raise GpunodeError("refused")
        manifests = (event.manifest("node") for event in events)
        self.extend((manifest["reason"], manifest["count"]) for manifest in manifests)


@pytest.fixture
async def sent(rig, monkeypatch):
    server = Server()
    monkeypatch.setattr(event_recorder, "_record", server.record)
    rig.statuses.node.set(NodeStatus(allocatable={}))
    task = asyncio.create_task(
        event_recorder.EventRecorder(rig.root, rig.configs, rig.statuses, rig.clock).run()
    )
    yield server
    await cancel(task)


async def test_repeats_raise_one_events_count_once_a_minute(rig, sent):
    for _ in range(REPEAT_INTERVAL + 30):
        await rig.xid(rig.cards[0], 13)
        await rig.clock.advance(1)
    await rig.poll(30)

    assert [reason for reason, _ in sent] == ["Xid13"] * 3
    assert sent[-1] == ("Xid13", REPEAT_INTERVAL + 30)


async def test_a_storm_of_codes_is_rate_limited_and_a_fault_is_still_sent(rig, sent):
    for second in range(60):
        for card in rig.cards:
            await rig.xid(card, 1000 + second)
        await rig.clock.advance(1)
    await rig.xid(rig.cards[0], 79)
    await rig.clock.advance(1)

    assert ("Xid79", 1) in sent
    assert len(sent) <= BURST + 60 / SECONDS_PER_EVENT


async def test_an_event_that_was_refused_is_reported_and_sent_later(rig, sent):
    sent.is_down = True
    await rig.xid(rig.cards[0], 79)
    await rig.clock.advance(1)
    assert "node.events_failed" in rig.problems

    sent.is_down = False
    await rig.clock.advance(RETRY_INTERVAL)
    assert (sent, rig.problems) == ([("Xid79", 1)], ["xid.79"])
