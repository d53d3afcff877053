"""Times the .deb's agent, in turns with another plugin if one is named.

See docs/internals/performance.md.
"""

import contextlib
import os
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path

from installed import Installed
from plugin_runner import PluginRunner, build_library

from helpers.node import Node
from helpers.processes import cpu_seconds, mebibytes
from lab.cluster import Cluster

STARTS, RESTARTS, ADMISSIONS, BURST, CHOICES, IDLE_SECONDS = 9, 21, 500, 25, 3, 60


def in_turns(plugins, rounds, measure):
    """Returns each plugin's median in milliseconds. Taking turns spreads the noise evenly."""
    times = [[measure(plugin) for plugin in plugins] for _ in range(rounds)]
    return [1000 * statistics.median(of_plugin) for of_plugin in zip(*times, strict=True)]


def start(plugin, gpus):
    plugin.stop()
    return plugin.start(gpus)


def rested(measure, *arguments):
    def after_a_rest(plugin):
        time.sleep(0.005)
        return measure(plugin, *arguments)

    return after_a_rest


def admit_in_a_burst(plugin):
    return statistics.median(plugin.admit(2) for _ in range(BURST))


def driver_calls(plugin):
    """Returns the NVML calls of one admission, as a median so that a poll does not count."""
    return statistics.median(plugin.driver_calls_to_admit(2) for _ in range(BURST))


def measure(plugins):
    yield "Start to first list, ms", in_turns(plugins, STARTS, lambda plugin: start(plugin, 8))
    plugins[0].use_every_part()
    time.sleep(10)
    yield "Admission after a rest, ms", in_turns(plugins, ADMISSIONS, rested(PluginRunner.admit, 2))
    yield "Admission back to back, ms", in_turns(plugins, ADMISSIONS // BURST, admit_in_a_burst)
    yield "NVML calls in an admission", list(map(driver_calls, plugins))
    yield "An empty call, ms", in_turns(plugins, ADMISSIONS, rested(PluginRunner.empty_call))
    yield (
        "Kubelet restart to first list, ms",
        in_turns(plugins, RESTARTS, PluginRunner.restart_kubelet),
    )
    time.sleep(5)
    before = [cpu_seconds(plugin.pids) for plugin in plugins]
    time.sleep(IDLE_SECONDS)
    used = [cpu_seconds(plugin.pids) - then for plugin, then in zip(plugins, before, strict=True)]
    yield "Idle CPU, % of a core", [100 * seconds / IDLE_SECONDS for seconds in used]
    yield "Memory (PSS), MiB", [mebibytes(plugin.pids) for plugin in plugins]
    for plugin in plugins:
        start(plugin, 16)
    time.sleep(2)
    yield "Choosing 4 of 16, ms", in_turns(plugins, CHOICES, rested(PluginRunner.prefer, 4))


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
        plugins = [Installed(scratch, node)]
        if peer:
            define_node_features(cluster)
            access = {
                "NODE_NAME": "peer",
                "KUBECONFIG": str(cluster.directory / "admin.kubeconfig"),
            }
            plugins.append(PluginRunner(scratch / "peer", scratch, peer, **access))
        for plugin in plugins:
            stack.callback(plugin.stop)
        columns = ("ours", "peer", "ratio") if peer else ("ours",)
        print(f"{'':34}" + "".join(f"{name:>10}" for name in columns))
        for what, figures in measure(plugins):
            ratio = f"{figures[0] / figures[1]:10.3g}" if peer else ""
            print(
                f"{what:34}" + "".join(f"{figure:10.2f}" for figure in figures) + ratio, flush=True
            )


if __name__ == "__main__":
    main()
