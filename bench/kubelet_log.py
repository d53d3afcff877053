"""Times kubelet's start from its log, for the benchmarks in the lab."""

import re
import statistics

DAY = 86400
LIST = "State pushed for device plugin"
ADMISSION = '"SyncLoop ADD" source="api"'


def log_more(node):
    """Makes kubelet log just enough to time the two events, since logging changes the race."""
    node.vm.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--vmodule=client=2,kubelet=2\n")


def seconds_to(words, log, since):
    """Returns the seconds from `since` to the first line of kubelet's log that has these words.

    It uses kubelet's own timestamp, a time of day in UTC, since the journal's lags under load.
    """
    hours, minutes, seconds = map(float, re.search(rf"(\d\d):(\d\d):(\S+) .*{words}", log).groups())
    return (3600 * hours + 60 * minutes + seconds - since) % DAY


def print_spread(what, times):
    spread = f"{min(times):.2f} to {max(times):.2f}"
    print(f"{what}: median {statistics.median(times):.2f} s, {spread}", flush=True)
