"""How long a conflicting device plugin is remembered after it has stopped."""

import socket

import pytest

from gpunode.deviceplugin.conflicts import ConflictWatch
from gpunode.model import Snapshot, Status
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.vendors.amd.vendor import Amd


@pytest.mark.parametrize(("kubelet_restarts", "remembered_for"), [(False, 1), (True, 29)])
async def test_a_conflict_is_remembered_for_longer_when_kubelet_restarts(
    root, clock, kubelet_restarts, remembered_for
):
    (directory := root / "var/lib/kubelet/device-plugins").mkdir(parents=True)
    (directory / "kubelet.sock").touch()
    statuses = StatusStore(Status(Snapshot()))
    watch = ConflictWatch(
        Root(root), {"amd": Amd(Root(root)).devices.plugin_sockets}, statuses, clock
    )
    with socket.socket(socket.AF_UNIX) as other_plugin:
        other_plugin.bind(str(directory / "amd.com_cpx_nps4"))
        other_plugin.listen()
        watch.refresh()
    if kubelet_restarts:
        (directory / "kubelet.sock").unlink()

    seen = []
    for seconds in (remembered_for, 1.5):
        await clock.advance(seconds)
        watch.refresh()
        seen.append(list(statuses.value.conflicts))

    assert seen == [["amd"], []]
