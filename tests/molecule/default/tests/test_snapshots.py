"""The lab's own snapshots, on which every other test relies."""

from lab.snapshots import INSTALLED


def test_restoring_a_snapshot_turns_back_the_clock_that_watchdogs_use(node):
    later = float(node.vm.output("sleep 15; cat /proc/uptime").split()[0])

    INSTALLED.restore()

    assert float(node.vm.read("/proc/uptime").split()[0]) < later
