"""When a restart of the agent waits for kubelet, whose hold would end with the agent."""

import asyncio

import pytest

from gpunode.deviceplugin.hold.agent_restart import until_kubelet_has_started
from gpunode.model import HoldStatus, Snapshot, Status
from gpunode.util.status_store import StatusStore
from helpers.clock import soon

IDLE, ACTIVE = HoldStatus(has_holder=True), HoldStatus(has_holder=True, is_active=True)
CONNECTED = frozenset({"nvidia.com/gpu"})
STARTED, STOPPED = "echo ActiveState=active", "echo ActiveState=inactive"


def restart(host, answer, hold, connected=frozenset()):
    """Begins the wait on a host where no process is named kubelet, and systemctl says `answer`."""
    host.write("/usr/lib/systemd/system/kubelet.service", "")
    host.write("/run/systemd/system/present", "")
    host.script("systemctl", f"echo LoadState=loaded; {answer}")
    statuses = StatusStore(Status(Snapshot(), hold=hold, connected_resources=connected))
    return statuses, asyncio.create_task(until_kubelet_has_started(host.root, statuses))


@pytest.mark.parametrize(
    ("answer", "hold"),
    [(STARTED, ACTIVE), (STARTED, IDLE), ("exit 1", ACTIVE)],
    ids=["just forked", "the holder has not reported the last exit", "systemd cannot say"],
)
async def test_a_restart_waits_until_a_starting_kubelet_has_the_lists(scratch_host, answer, hold):
    statuses, waiting = restart(scratch_host, answer, hold)

    done, _ = await asyncio.wait([waiting], timeout=0.5)
    assert not done

    statuses.connected_resources.set(CONNECTED)
    statuses.hold.set(IDLE)
    await soon(waiting)


@pytest.mark.parametrize(
    ("answer", "hold", "connected"),
    [
        (STOPPED, ACTIVE, frozenset()),
        (STARTED, IDLE, CONNECTED),
        (STARTED, HoldStatus(), frozenset()),
    ],
    ids=["kubelet is stopped", "kubelet has the lists", "no GPU is allocated"],
)
async def test_a_restart_does_not_wait_otherwise(scratch_host, answer, hold, connected):
    _, waiting = restart(scratch_host, answer, hold, connected)

    done, _ = await asyncio.wait([waiting], timeout=30)

    assert [task.exception() for task in done] == [None]
