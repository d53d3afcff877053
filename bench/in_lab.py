"""Measures site.yml in the lab, and how GPU pods fare there over reboots and restarts.

See docs/internals/performance.md.
"""

import os
import re

from kubelet_log import log_more
from reboots import report_reboots
from restarts_in_lab import report_agent_restarts, report_kubelet_restarts, report_start_delay

from lab import restarts
from lab.lab import Lab
from lab.node import Node
from lab.snapshots import INSTALLED
from lab.support import PROJECT, run


def report_site(what):
    """Runs site.yml, and prints how many tasks ran and how many ssh round trips they took."""
    output = run(
        *("ansible-playbook", "-vvv", "--inventory", Lab.inventory, "playbooks/site.yml"),
        "--extra-vars=gpunode_verify_timeout=300",
        cwd=PROJECT,
        timeout=1800,
    ).stdout
    ran, trips = re.search(r" ok=(\d+) +changed", output)[1], output.count(" SSH: EXEC ")
    print(f"site.yml {what}: {ran} tasks ran, with {trips} ssh round trips", flush=True)


def with_defaults(_node):
    pass


def without_the_hold(node):
    restarts.configure(node, "hold_admission: false")


def with_etc_resolv_conf(node):
    restarts.set_resolv_conf(node, "/etc/resolv.conf")


def without_the_handover(node):
    restarts.add_drop_in(node, "gpunode.service", "Service", "RestartKillSignal=SIGTERM")


HOLD_SETTINGS = with_defaults, without_the_hold, with_etc_resolv_conf
BENCHMARKS = {
    "reboots": (report_reboots, HOLD_SETTINGS),
    "kubelet": (report_kubelet_restarts, HOLD_SETTINGS),
    "delay": (report_start_delay, HOLD_SETTINGS),
    "agent": (report_agent_restarts, (with_defaults, without_the_handover)),
}


def report(name, rounds):
    """Runs one benchmark with each of its settings, each time on a freshly installed node."""
    measure, settings = BENCHMARKS[name]
    for prepare in settings:
        print(f"== {name}, {prepare.__name__.replace('_', ' ')}", flush=True)
        INSTALLED.restore()
        node = Node()
        log_more(node)
        prepare(node)
        restarts.restart_kubelet(node)
        node.wait_until_served()
        measure(node, rounds)


if __name__ == "__main__":
    names = os.environ.get("ONLY", "").split() or BENCHMARKS
    if unknown := set(names) - BENCHMARKS.keys():
        raise SystemExit(f"ONLY has {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")
    lab = Lab()
    lab.up(os.environ.get("SUITE", "bookworm"))
    try:
        report_site("on a fresh host")
        report_site("at rest")
        lab.save(INSTALLED.name)
        for name in names:
            report(name, int(os.environ.get("ROUNDS", "20")))
    finally:
        lab.down()
