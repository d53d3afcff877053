import socket

import pytest

from gpunode.deviceplugin.conflicts import ConflictWatch
from gpunode.model import Snapshot, Status
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.vendors.amd.vendor import Amd


@pytest.mark.parametrize(("kubelet_restarts", "remembered_for"), [(False, 1), (True, 29)])
async def test_a_rival_is_remembered_for_longer_over_a_restart_of_kubelet(
    root, clock, kubelet_restarts, remembered_for
):
    (directory := root / "var/lib/kubelet/device-plugins").mkdir(parents=True)
    (directory / "kubelet.sock").touch()
    board = StatusStore(Status(Snapshot()))
    watch = ConflictWatch(Root(root), {"amd": Amd(Root(root)).devices.plugin_sockets}, board, clock)
    with socket.socket(socket.AF_UNIX) as rival:
        rival.bind(str(directory / "amd.com_cpx_nps4"))
        rival.listen()
        watch.refresh()
    if kubelet_restarts:
        (directory / "kubelet.sock").unlink()

    seen = []
    for seconds in (remembered_for, 1.5):
        await clock.advance(seconds)
        watch.refresh()
        seen.append(list(board.value.conflicts))

    assert seen == [["amd"], []]
