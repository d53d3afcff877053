"""The .deb's agent, in turns with another plugin if one is named. See docs/performance.md."""

import contextlib
import os
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path

from contestant import Contestant, build_library
from installed import Installed

from helpers.node import Node
from helpers.processes import cpu_seconds, mebibytes
from lab.cluster import Cluster

STARTS, RESTARTS, ADMISSIONS, BURST, CHOICES, IDLE_SECONDS = 9, 21, 500, 25, 3, 60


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


def measure(everyone):
    yield "Start to first list, ms", in_turns(everyone, STARTS, lambda each: start(each, 8))
    everyone[0].use_every_part()
    time.sleep(10)
    yield "Admission after a rest, ms", in_turns(everyone, ADMISSIONS, rested(Contestant.admit, 2))
    yield "Admission back to back, ms", in_turns(everyone, ADMISSIONS // BURST, admit_in_a_burst)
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


def define_node_features(cluster):
    """The custom resource in which a labeller hands its labels to Node Feature Discovery."""
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1alpha1", "served": True, "storage": True}
    spec = {
        "group": "nfd.k8s-sigs.io",
        "names": {"kind": "NodeFeature", "plural": "nodefeatures"},
        "scope": "Namespaced",
        "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
    }
    definition = {"metadata": {"name": "nodefeatures.nfd.k8s-sigs.io"}, "spec": spec}
    cluster.request("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)


def main():
    if os.geteuid():
        sys.exit("bench/plugin.py needs root, to give each plugin mounts of its own")
    peer = [shlex.split(os.environ[name]) for name in ("PEER", "LABELLER") if os.environ.get(name)]
    with contextlib.ExitStack() as stack:
        scratch = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="gpunode-", dir="/tmp"))
        )
        build_library(scratch)
        cluster = Cluster(scratch / "cluster")
        stack.callback(cluster.stop)
        node = Node(scratch / "ours", cluster, cluster.start()).join().register()
        everyone = [Installed(scratch, node)]
        if peer:
            define_node_features(cluster)
            access = {
                "NODE_NAME": "peer",
                "KUBECONFIG": str(cluster.directory / "admin.kubeconfig"),
            }
            everyone.append(Contestant(scratch / "peer", scratch, peer, **access))
        for each in everyone:
            stack.callback(each.stop)
        columns = ("ours", "peer", "ratio") if peer else ("ours",)
        print(f"{'':34}" + "".join(f"{name:>10}" for name in columns))
        for what, figures in measure(everyone):
            ratio = f"{figures[0] / figures[1]:10.3g}" if peer else ""
            print(f"{what:34}" + "".join(f"{each:10.2f}" for each in figures) + ratio, flush=True)


if __name__ == "__main__":
    main()
