"""The .deb's agent with as many devices as a resource may have.

See docs/internals/performance.md.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from installed import unpack_package
from timing import agent_and_kubelet

from lab.support import wait_for

ROUNDS, REST_SECONDS, MAX_CPU_SECONDS = 10, 20, 0.2
CASES = {
    "8 x 4,000": ("h100x8", 4000, 0),
    "1 x 32,000": ("t4", 32_000, 0),
    "8 x 4,000, held": ("h100x8", 4000, 16),
}


def cpu_seconds(agent):
    """Returns the CPU time of the agent's own process, with that of threads which have ended."""
    fields = Path(f"/proc/{agent.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def run_pods(kubelet, device_ids):
    """Each pod gets 1,000 replicas, which kubelet lists one by one, as it does with a topology."""
    for start in range(0, len(device_ids), 1000):
        name = f"team/job-{start}"
        kubelet.run_pod(name, "nvidia.com/gpu", device_ids[start : start + 1])
        for device_id in device_ids[start + 1 : start + 1000]:
            devices = kubelet.pods[name].containers[0].devices
            devices.add(resource_name="nvidia.com/gpu", device_ids=[device_id])
    entries = {f"uid-{n}": device_ids[n : n + 1000] for n in range(0, len(device_ids), 1000)}
    kubelet.checkpoint_pods(entries)
    return entries


def cpu_per_health_change(agent, kubelet, entries):
    """Yields the agent's CPU seconds for each change of one GPU's health."""
    session = kubelet.watching()
    for number in range(2 * ROUNDS):
        lists, before = len(session.lists), cpu_seconds(agent)
        agent.ask("release" if number % 2 else "quarantine", gpus=["0"], reason="a benchmark")
        wait_for("the new list", lambda count=lists: len(session.lists) > count)
        kubelet.checkpoint_pods(entries)  # Kubelet writes its checkpoint after each list.
        time.sleep(0.3)  # For what follows the list, such as writing the ledger.
        yield cpu_seconds(agent) - before
        del session.lists[:-1]


def percent_while_a_change_waits(agent, kubelet, settings):
    if not kubelet.pods:
        run_pods(kubelet, kubelet.watching().healthy[:1])
    agent.configure(**settings | {"pools": [{"replicas": settings["pools"][0]["replicas"] - 1}]})
    agent.ask("reload")
    agent.wait_for_problem("pool.waiting")
    time.sleep(3)
    before = cpu_seconds(agent)
    time.sleep(REST_SECONDS)
    return 100 * (cpu_seconds(agent) - before) / REST_SECONDS


def measure(launcher, profile, replicas, pods):
    settings = {"simulate": profile, "pools": [{"replicas": replicas}], "poll_interval_seconds": 5}
    with agent_and_kubelet() as (agent, kubelet):
        agent.command = [launcher]
        agent.start(**settings)
        session = kubelet.watching()
        assert len(session.healthy) == 32_000
        assert "_upb" not in Path(f"/proc/{agent.process.pid}/maps").read_text(), "native protobuf"
        entries = run_pods(kubelet, session.healthy[::2][: 1000 * pods])
        agent.wait_for("the pods", lambda status: not pods or status["gpus"][-1]["pods"])
        changes = list(cpu_per_health_change(agent, kubelet, entries))
        started = time.perf_counter()
        session.allocate(session.prefer(session.healthy[1::2] if pods else session.healthy, 1))
        admission = time.perf_counter() - started
        waiting = percent_while_a_change_waits(agent, kubelet, settings)
        return statistics.median(changes), max(changes), admission, waiting


def main():
    print(f"{'':16}{'median, s':>12}{'worst, s':>12}{'admission, s':>14}{'waiting, %':>12}")
    with tempfile.TemporaryDirectory() as scratch:
        launcher = unpack_package(Path(scratch))
        for name, case in CASES.items():
            median, worst, admission, waiting = measure(launcher, *case)
            print(f"{name:16}{median:12.3f}{worst:12.3f}{admission:14.3f}{waiting:12.1f}")
            if worst >= MAX_CPU_SECONDS:
                sys.exit(f"a change of health took {MAX_CPU_SECONDS} s of CPU or more")


main()
