"""The .deb's agent, in turns with another plugin if one is named. See docs/performance.md."""

import contextlib
import os
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path

from contestant import Contestant, build_library, unpack_package

from helpers.processes import cpu_seconds, mebibytes
from lab.support import run

STARTS, RESTARTS, ADMISSIONS, BURST, CHOICES, IDLE_SECONDS = 9, 21, 500, 25, 3, 60
SCRAPE = "import urllib.request as u; u.urlopen('http://127.0.0.1:9400/metrics').read()"


def in_turns(contestants, rounds, measure):
    """Each one's median, in milliseconds. Taking turns spreads the machine's noise evenly."""
    times = [[measure(each) for each in contestants] for _ in range(rounds)]
    return [1000 * statistics.median(own) for own in zip(*times, strict=True)]


def start(contestant, gpus):
    contestant.stop()
    return contestant.start(gpus)


def rested(measure, *arguments):
    def after_a_rest(contestant):
        time.sleep(0.005)
        return measure(contestant, *arguments)

    return after_a_rest


def admit_in_a_burst(contestant):
    return statistics.median(contestant.admit(2) for _ in range(BURST))


def driver_calls(contestant):
    """The median leaves out a poll that falls into one of them."""
    return statistics.median(contestant.driver_calls_to_admit(2) for _ in range(BURST))


def scrape(ours):
    inside = ["nsenter", "--net", "--target", ours.pids[0]]
    run(*inside, "busybox", "ip", "link", "set", "lo", "up")
    run(*inside, sys.executable, "-c", SCRAPE, env={"PATH": os.environ["PATH"]})


def measure(everyone):
    yield "Start to first list, ms", in_turns(everyone, STARTS, lambda each: start(each, 8))
    scrape(everyone[0])
    time.sleep(10)
    yield "Admission, 2 of 8, ms", in_turns(everyone, ADMISSIONS, rested(Contestant.admit, 2))
    yield "The same in a burst, ms", in_turns(everyone, ADMISSIONS // BURST, admit_in_a_burst)
    yield "NVML calls in an admission", list(map(driver_calls, everyone))
    yield "An empty call, ms", in_turns(everyone, ADMISSIONS, rested(Contestant.ask_nothing))
    yield (
        "Kubelet restart to first list, ms",
        in_turns(everyone, RESTARTS, Contestant.restart_kubelet),
    )
    time.sleep(5)
    before = [cpu_seconds(each.pids) for each in everyone]
    time.sleep(IDLE_SECONDS)
    used = [cpu_seconds(each.pids) - then for each, then in zip(everyone, before, strict=True)]
    yield "Idle CPU, % of a core", [100 * seconds / IDLE_SECONDS for seconds in used]
    yield "Memory (PSS), MiB", [mebibytes(each.pids) for each in everyone]
    for each in everyone:
        start(each, 16)
    time.sleep(2)
    yield "Choosing 4 of 16, ms", in_turns(everyone, CHOICES, rested(Contestant.prefer, 4))


def main():
    if os.geteuid():
        sys.exit("bench/plugin.py needs root, to give each plugin mounts and a network of its own")
    peer = [shlex.split(os.environ[name]) for name in ("PEER", "LABELLER") if os.environ.get(name)]
    with contextlib.ExitStack() as stack:
        scratch = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="gpunode-", dir="/tmp"))
        )
        build_library(scratch)
        commands = {"ours": [unpack_package(scratch)], **({"peer": peer} if peer else {})}
        everyone = [Contestant(scratch / name, scratch, own) for name, own in commands.items()]
        for each in everyone:
            stack.callback(each.stop)
        print(f"{'':34}" + "".join(f"{name:>10}" for name in (*commands, *["ratio"] * bool(peer))))
        for what, figures in measure(everyone):
            ratio = f"{figures[0] / figures[1]:10.3g}" if peer else ""
            print(f"{what:34}" + "".join(f"{each:10.2f}" for each in figures) + ratio, flush=True)


if __name__ == "__main__":
    main()
