"""How soon kubelet learns of a fault, and the cost of an event storm.

See docs/internals/performance.md.
"""

import threading
import time
from pathlib import Path

from timing import admission_times, agent_and_kubelet, show

from gpunode.sim.events import QueuedXid, enqueue, write_log
from gpunode.sim.faults import CallFault, Faults, store_faults
from gpunode.sim.tree import STATE_DIRECTORY
from lab.support import wait_for

ROUNDS = 20
STORM_SECONDS, XIDS_PER_SECOND = 30, 10_000


def withdrawal_times(agent, session, trigger):
    for _ in range(ROUNDS):
        started = time.perf_counter()
        trigger()
        wait_for("the withdrawal", lambda: len(session.healthy) == 7, interval=0.0005)
        yield time.perf_counter() - started
        agent.inject()
        agent.ask("release", gpus=["0"], reason="next round")
        wait_for("the return", lambda: len(session.healthy) == 8)
        time.sleep(1.1)  # Events trigger at most one poll a second.


def storm(root, stop):
    due = time.monotonic()
    while not stop.wait(max(0, due - time.monotonic())):
        due += 100 / XIDS_PER_SECOND
        enqueue(root, [QueuedXid(1, 13)] * 100)
        write_log(root, ["NVRM: Xid (PCI:0000:2a:00): 13, pid=1, name=a, storm"] * 100)


def resident_mib(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) / 256


def measure(agent, session):
    root, lost = agent.host.root, Faults(calls=(CallFault("GPU_IS_LOST", gpu=0),))
    faults_file = root.path(f"{STATE_DIRECTORY}/faults.json")
    triggers = {
        "Xid in the kernel's log": lambda: write_log(root, ["NVRM: Xid (PCI:0000:18:00): 48, a"]),
        "Xid from NVML": lambda: enqueue(root, [QueuedXid(0, 119)]),
        "GPU lost, reported by NVML alone": lambda: store_faults(faults_file, lost),
    }
    for label, trigger in triggers.items():
        show(label, withdrawal_times(agent, session, trigger))
    show("Admission", admission_times(session, 5))

    stop, before = threading.Event(), resident_mib(agent.process.pid)
    threading.Thread(target=storm, args=(root, stop), daemon=True).start()
    show("Admission in a storm", admission_times(session, STORM_SECONDS))
    show(
        "Xid in the kernel's log, in a storm",
        withdrawal_times(agent, session, next(iter(triggers.values()))),
    )
    stop.set()
    count = agent.ask("explain", gpu="1")["event_counts"]["xid.13"]
    print(
        f"{count} Xids: resident memory {before:.1f} to {resident_mib(agent.process.pid):.1f} MiB"
    )


def main():
    with agent_and_kubelet() as (agent, kubelet):
        agent.start(poll_interval_seconds=5)
        measure(agent, kubelet.watching())


main()
