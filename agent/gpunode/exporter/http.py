"""Reads and answers one HTTP request.

prometheus_client's server is not used, because it starts a thread for every client.
"""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

import h11

from gpunode.exporter.text import CONTENT_TYPE
from gpunode.model import Status, problem_ids
from gpunode.util.networks import Address
from gpunode.util.servers import MAX_REQUEST_BYTES

PLAIN_TEXT = "text/plain; charset=utf-8"


async def read_request(reader: asyncio.StreamReader) -> h11.Request | None:
    """Returns the client's request, or None if it did not send valid HTTP."""
    connection = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_REQUEST_BYTES)
    try:
        while (event := connection.next_event()) is h11.NEED_DATA:
            connection.receive_data(await reader.read(MAX_REQUEST_BYTES))
    except h11.RemoteProtocolError:
        return None
    return event if isinstance(event, h11.Request) else None


def respond(request: h11.Request | None, status: Status, metrics: Callable[[], bytes]) -> bytes:
    """Returns the response for an allowed client. `metrics` is called only for a scrape."""
    content_type = PLAIN_TEXT
    path = request and request.target.partition(b"?")[0]
    if request is None:
        code, body = HTTPStatus.BAD_REQUEST, b"Not an HTTP request.\n"
    elif path != b"/metrics" and path not in PROBES:
        code, body = HTTPStatus.NOT_FOUND, b"The metrics are at /metrics.\n"
    elif request.method not in (b"GET", b"HEAD"):
        code, body = HTTPStatus.METHOD_NOT_ALLOWED, b"Use GET.\n"
    elif path in PROBES:
        failure = PROBES[path](status)
        code = HTTPStatus.SERVICE_UNAVAILABLE if failure else HTTPStatus.OK
        body = f"{failure or 'ok'}\n".encode()
    else:
        code, body, content_type = HTTPStatus.OK, metrics(), CONTENT_TYPE
    return _response(request, code, body, content_type)


def refuse(request: h11.Request | None, client: Address) -> bytes:
    """Returns the 403, which is the same for every path and says nothing about the host."""
    body = f"{client} may not read this. Add it to metrics.allow in gpunode's configuration.\n"
    return _response(request, HTTPStatus.FORBIDDEN, body.encode(), PLAIN_TEXT)


def _response(
    request: h11.Request | None, code: HTTPStatus, body: bytes, content_type: str
) -> bytes:
    headers = {
        "Allow": "GET, HEAD",
        "Connection": "close",
        "Content-Length": str(len(body)),
        "Content-Type": content_type,
    }
    response = h11.Response(status_code=code, reason=code.phrase, headers=list(headers.items()))
    head = h11.Connection(h11.SERVER).send(response)
    return head if request and request.method == b"HEAD" else head + body


def _liveness_failure(status: Status) -> str | None:
    """Returns why the agent is unhealthy. GPU faults do not count, since a restart fixes none."""
    has_failed = any(problem.id == problem_ids.AGENT_PART_FAILED for problem in status.problems)
    return "a task of the agent has failed" if has_failed else None


def _readiness_failure(status: Status) -> str | None:
    """Returns why no pod could get a GPU, or None if one could."""
    if not any(resource.healthy_count for resource in status.snapshot.resources.values()):
        return "no device is healthy"
    return None if status.is_connected else "kubelet does not watch every resource"


# dcgm-exporter's probe is at /health, so that path works too.
PROBES = {
    b"/healthz": _liveness_failure,
    b"/health": _liveness_failure,
    b"/readyz": _readiness_failure,
}
