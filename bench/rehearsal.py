"""site.yml's cost, and GPU pods over reboots, on a fresh lab VM. See docs/internals/performance.md."""

import os
import re

from reboots import report_reboots

from lab.lab import Lab
from lab.support import PROJECT, run


def site(what):
    said = run(
        *("ansible-playbook", "-vvv", "--inventory", Lab.inventory, "playbooks/site.yml"),
        "--extra-vars=gpunode_verify_timeout=300",
        cwd=PROJECT,
        timeout=1800,
    ).stdout
    ran, trips = re.search(r" ok=(\d+) +changed", said)[1], said.count(" SSH: EXEC ")
    print(f"site.yml {what}: {ran} tasks ran, with {trips} ssh round trips", flush=True)


if __name__ == "__main__":
    lab = Lab()
    lab.up(os.environ.get("SUITE", "bookworm"))
    try:
        site("on a fresh host")
        site("at rest")
        report_reboots(int(os.environ.get("REBOOTS", "6")))
    finally:
        lab.down()
