"""When a kubelet that is held at its checkpoint is released."""

import asyncio
import json

import pytest

from gpunode.deviceplugin.hold.sync_loop import SyncLoop
from gpunode.util.tasks import cancel
from lab.support import wait_for

# When kubelet's sync loop wakes, after its start: see syncLoop in pkg/kubelet/kubelet.go.
WAKES = [0, 0.1, 0.3, 0.7, 1.5, 3.1, 6.3, 11.3, 16.3, 21.3, 26.3, 31.3]


class Time:
    seconds = 0.0

    def now(self):
        return self.seconds


def release_times(loop, time, start, end):
    found = []
    for step in range(round(start * 20), round(end * 20)):
        time.seconds = step / 20
        found += [time.seconds] if loop.has_begun_long_sleep else []
    return found


@pytest.mark.parametrize("loop_start", [-0.5, 0, 0.5, 1.4])
def test_without_a_journal_each_release_leaves_time_to_register(scratch_host, loop_start):
    time = Time()

    times = release_times(SyncLoop(scratch_host.root, 7, 0, time), time, 0, 28)

    assert 4 < times[0] < 5
    for release in times:
        assert (
            min(wake for wake in WAKES if loop_start + wake > release) + loop_start > release + 0.4
        )


def test_an_agent_that_comes_late_waits_for_the_journal_before_it_estimates(scratch_host):
    time = Time()
    time.seconds = 7.9

    times = release_times(SyncLoop(scratch_host.root, 7, 0, time), time, 7.9, 20)

    assert times[0] == pytest.approx(12.8, abs=0.1)


async def follow(host, messages):
    """Returns a SyncLoop that has read these messages from the journal, its task and its clock."""
    entries = (
        {"MESSAGE": text, "__MONOTONIC_TIMESTAMP": f"{at * 1e6:.0f}"} for at, text in messages
    )
    host.write("/entries", "".join(f"{json.dumps(entry)}\n" for entry in entries))
    host.script("journalctl", 'cat entries; sleep 0.2; echo "$@" >asked; exec sleep 60')
    time = Time()
    loop = SyncLoop(host.root, 7, 0, time)
    following = asyncio.create_task(loop.follow_journal())
    await asyncio.to_thread(wait_for, "the lines", lambda: host.root.read("/asked"))
    return loop, following, time


@pytest.mark.parametrize(
    ("line", "is_estimated"), [("Flag --x is deprecated", True), ("Started kubelet", False)]
)
async def test_only_kubelets_own_log_replaces_the_estimate(scratch_host, line, is_estimated):
    loop, following, time = await follow(scratch_host, [(0, line)])
    times = release_times(loop, time, 0, 10)
    await cancel(following)

    assert bool(times) == is_estimated


@pytest.mark.parametrize(("count", "is_released"), [(5, False), (6, True), (7, True)])
async def test_with_a_journal_the_release_follows_the_line_before_a_long_sleep(
    scratch_host, count, is_released
):
    messages = [(99, "Starting kubelet main sync loop")]
    messages += [(100 + wake, 'E "Skipping pod synchronization"') for wake in WAKES[:count]]
    loop, following, time = await follow(scratch_host, messages)
    last = messages[-1][0]
    times = release_times(loop, time, last, last + 10)
    await cancel(following)

    assert "_PID=7" in scratch_host.read("/asked")
    assert bool(times) == is_released
    assert all(each - last < 1 for each in times)
