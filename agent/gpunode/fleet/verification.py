"""Checks that the GPUs which the agent advertises have reached kubelet, the Node and the metrics.

This runs on the host, and also against agents of earlier versions.
"""

import contextlib
import http.client
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from http import HTTPStatus

from gpunode.fleet.baseline import AgentStatus
from gpunode.util.errors import GpunodeError, describe

POLL_INTERVAL = 1
# Even a timeout of 0 allows this long, since the agent may have been reloaded a moment ago.
MIN_WAIT_SECONDS = 5
SCRAPE_TIMEOUT = 30


@dataclass(frozen=True)
class Expectation:
    """What a node must show to count as working."""

    # The least number of healthy GPUs.
    gpus: int = 1
    # Resources that need no healthy device. Every other resource needs one.
    may_be_empty: Collection[str] = ()
    # Whether an agent in shadow mode passes, although kubelet does not see its devices.
    allow_shadow: bool = False
    # Whether kubelet and the Node must agree with the agent.
    check_cluster: bool = True

    def is_met_by(self, status: AgentStatus) -> bool:
        # GPUs are counted, because replicas, partitions and exclusions change the device count.
        has_gpus = sum(bool(gpu["healthy"]) for gpu in status["gpus"]) >= self.gpus
        has_devices = all(
            resource["healthy"] or resource["leaving"] or resource["name"] in self.may_be_empty
            for resource in status["resources"]
        )
        is_exempt = not self.check_cluster or (self.allow_shadow and bool(status.get("shadow")))
        return has_gpus and has_devices and (is_exempt or _cluster_agrees(status))


def wait_until_met(
    expectation: Expectation, ask: Callable[[], AgentStatus], timeout: float
) -> AgentStatus:
    """Returns the first status that meets the expectation, or raises with the agent's problems."""
    deadline = time.monotonic() + max(timeout, MIN_WAIT_SECONDS)
    while True:
        try:
            status = ask()
        except GpunodeError as error:
            details = [str(error)]
        else:
            if expectation.is_met_by(status):
                return status
            details = _describe(status)
        if time.monotonic() >= deadline:
            heading = f"the GPUs ({expectation.gpus} or more) have not reached the cluster."
            raise GpunodeError("\n".join([heading, *details]))
        time.sleep(POLL_INTERVAL)


def scrape_metrics(status: AgentStatus) -> None:
    """Raises unless the agent's metrics port answers. Does nothing if the port is off."""
    address = status["metrics"]["address"]
    # With TLS, an address shows that the agent has loaded its certificate. We do not connect,
    # since it may require a client certificate, and we have none.
    if address is None or status["metrics"].get("tls"):
        return
    address = f"localhost{address}" if address.startswith(":") else address
    connection = http.client.HTTPConnection(address, timeout=SCRAPE_TIMEOUT)
    try:
        with contextlib.closing(connection):
            connection.request("GET", "/metrics")
            response = connection.getresponse()
            response.read()
    except (OSError, http.client.HTTPException) as error:
        cause = describe(error)
    else:
        # If the port is bound to a public address, this request comes from it and may be refused.
        if response.status in (HTTPStatus.OK, HTTPStatus.FORBIDDEN):
            return
        cause = f"it answered {response.status} {response.reason}"
    raise GpunodeError(f"http://{address}/metrics cannot be scraped: {cause}")


def _cluster_agrees(status: AgentStatus) -> bool:
    return all(
        resource["kubelet_connected"]
        and (resource["healthy"] == resource["node_allocatable"] or not status["node"]["enabled"])
        for resource in status["resources"]
    )


def _describe(status: AgentStatus) -> list[str]:
    counts = [
        f"{resource['name']}: {resource['healthy']} healthy here, "
        f"{resource['node_allocatable'] or 0} allocatable on the Node."
        for resource in status["resources"]
    ]
    return counts + [f"{problem['seen']}. {problem['fix']}" for problem in status["problems"]]
