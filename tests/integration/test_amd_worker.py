"""AMD's worker with reads that do not return."""

import threading

from gpunode.sim.host import SimulatedHost
from gpunode.sim.profile import find_profile, load_profile
from gpunode.vendors.amd import worker


def test_a_release_reads_a_gpu_again_although_an_earlier_read_never_returned(root, monkeypatch):
    monkeypatch.setattr(worker, "READ_DEADLINE", 1)
    host = SimulatedHost(root)
    host.install(load_profile(find_profile("mi300x-vf")))
    addresses = [device.address for device in host.profile.pci_devices]
    stuck_once, has_ended = {addresses[1]}, threading.Event()

    class StuckOnce(worker.SysfsReader):
        def read_card(self, card):
            if card.address in stuck_once:
                stuck_once.clear()
                has_ended.wait(60)
            return card

    def failures(retry):
        return [bool(card.failure) for card in session.report(addresses, retry).cards]

    session = StuckOnce(host.root)
    try:
        assert [failures(retry=False), failures(retry=False)] == [[False, True]] * 2
        assert failures(retry=True) == [False, False]
    finally:
        has_ended.set()
