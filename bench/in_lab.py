"""Measures site.yml, and how GPU pods fare over reboots, in the lab.

See docs/internals/performance.md.
"""

import os
import re

from reboots import report_reboots

from lab.lab import Lab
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


if __name__ == "__main__":
    lab = Lab()
    lab.up(os.environ.get("SUITE", "bookworm"))
    try:
        report_site("on a fresh host")
        report_site("at rest")
        report_reboots(int(os.environ.get("REBOOTS", "6")))
    finally:
        lab.down()
