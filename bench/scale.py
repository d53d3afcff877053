"""How time and memory grow with ten times the input.

See docs/internals/performance.md.
"""

import statistics
import time

from scrapes import scrape
from timing import admission_times, agent_and_kubelet

from helpers.processes import family, mebibytes
from lab.support import wait_for

POLL_SECONDS = 0.5
CASES = {
    "8 x 10 replicas": ({"pools": [{"replicas": 10}]}, 0),
    "8 x 100 replicas": ({"pools": [{"replicas": 100}]}, 0),
    "8 partitions": ({"simulate": "mi300x"}, 0),
    "64 partitions": ({"simulate": "mi300x-cpx"}, 0),
    "250 pods": ({"pools": [{"replicas": 32}]}, 250),
    "2,500 pods": ({"pools": [{"replicas": 320}]}, 2500),
}


def first_scrapes(address):
    for _ in range(9):
        time.sleep(2 * POLL_SECONDS)
        yield scrape(address)[0]


def measure(settings, pods):
    with agent_and_kubelet() as (agent, kubelet):
        started = time.perf_counter()
        url = agent.start(poll_interval_seconds=POLL_SECONDS, **settings).http().url
        address, session = (url.host, url.port), kubelet.watching()
        for number, device in enumerate(session.healthy[:pods]):
            kubelet.run_pod(f"team/job-{number}", "nvidia.com/gpu", [device])
        wait_for(
            "the pods", lambda: not pods or b'job-%d"' % (pods - 1) in scrape(address)[1], 60, 1
        )
        times = (admission_times(session, 5), first_scrapes(address))
        medians = [1000 * statistics.median(series) for series in times]
        return 1000 * (session.listed_at - started), *medians, mebibytes(family(agent.process.pid))


print(f"{'':18}{'start, ms':>15}{'admission, ms':>15}{'scrape, ms':>15}{'PSS, MiB':>15}")
for name, case in CASES.items():
    print(f"{name:18}" + "".join(f"{figure:15.1f}" for figure in measure(*case)), flush=True)
