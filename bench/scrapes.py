"""The cost of a scrape with 8 GPUs of 7 MIG devices, each with a pod.

See docs/internals/performance.md.
"""

import multiprocessing
import random
import socket
import time

from timing import admission_times, agent_and_kubelet, show

from gpunode.sim.faults import ReadingOverride
from gpunode.sim.profile import dump_profile
from helpers.hosts import partitioned_h100s
from lab.support import wait_for

SECONDS, SCRAPES_PER_SECOND, FIRST_SCRAPES = 20, 50, 100


def scrape(address):
    started, body = time.perf_counter(), bytearray()
    with socket.create_connection(address, timeout=30) as connection:
        connection.sendall(b"GET /metrics HTTP/1.1\r\nHost: bench\r\n\r\n")
        while data := connection.recv(1 << 20):
            body += data
    return time.perf_counter() - started, body


def steady_scrapes(address):
    due, times = time.monotonic(), []
    for _ in range(SECONDS * SCRAPES_PER_SECOND):
        time.sleep(max(0, (due := due + 1 / SCRAPES_PER_SECOND) - time.monotonic()))
        times.append(scrape(address)[0])
    return times


def first_scrapes(agent, address):
    """Yields the times of scrapes that each follow a poll with new readings, as real ones do."""
    for degrees in range(100, 100 + FIRST_SCRAPES):
        power = (
            ReadingOverride("power_milliwatts", random.randrange(700_000), gpu) for gpu in range(8)
        )
        agent.inject(readings=(ReadingOverride("temperature_celsius", degrees), *power))
        agent.wait_for("a poll", lambda s, new=degrees: s["gpus"][0]["temperature_celsius"] == new)
        yield scrape(address)[0]


def main():
    # The scraper is a process so that it has its own GIL, and is forked before gRPC has threads.
    with multiprocessing.Pool(1) as scraper, agent_and_kubelet() as (agent, kubelet):
        (profile := agent.root / "sliced.yaml").write_text(dump_profile(partitioned_h100s()))
        settings = {"simulate": str(profile), "mig_strategy": "single"}
        url = agent.start(poll_interval_seconds=5, **settings).http().url
        address, session = (url.host, url.port), kubelet.watching()
        for number, device in enumerate(session.healthy):
            kubelet.run_pod(f"team/job-{number}", "nvidia.com/gpu", [device])
        wait_for("the pods", lambda: b"job-55" in scrape(address)[1])
        body = scrape(address)[1]
        print(f"{body.count(b'} ')} series, {len(body) // 1024} KiB")

        show("Admission", admission_times(session, SECONDS))
        scraping = scraper.apply_async(steady_scrapes, [address])
        show(
            f"Admission at {SCRAPES_PER_SECOND} scrapes a second", admission_times(session, SECONDS)
        )
        show("Those scrapes", scraping.get(SECONDS))
        agent.configure(poll_interval_seconds=0.5, **settings)
        agent.ask("reload")
        show("The first scrape after a poll", first_scrapes(agent, address))


if __name__ == "__main__":
    main()
