"""Answers one HTTP request. prometheus_client's own server starts a thread for every client."""

import asyncio
from http import HTTPStatus

import h11

from gpunode.exporter.exposition import CONTENT_TYPE, render
from gpunode.model import Status

MAX_REQUEST_BYTES = 16 * 1024


async def read_request(reader: asyncio.StreamReader) -> h11.Request | None:
    """None if the client sent something else."""
    connection = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_REQUEST_BYTES)
    try:
        while (event := connection.next_event()) is h11.NEED_DATA:
            connection.receive_data(await reader.read(MAX_REQUEST_BYTES))
    except h11.RemoteProtocolError:
        return None
    return event if isinstance(event, h11.Request) else None


def respond(request: h11.Request | None, status: Status) -> bytes:
    content_type = "text/plain; charset=utf-8"
    if request is None:
        code, body = HTTPStatus.BAD_REQUEST, b"Not an HTTP request.\n"
    elif request.target.partition(b"?")[0] != b"/metrics":
        code, body = HTTPStatus.NOT_FOUND, b"The metrics are at /metrics.\n"
    elif request.method not in (b"GET", b"HEAD"):
        code, body = HTTPStatus.METHOD_NOT_ALLOWED, b"Use GET.\n"
    else:
        code, body, content_type = HTTPStatus.OK, render(status), CONTENT_TYPE

    headers = {
        "Allow": "GET, HEAD",
        "Connection": "close",
        "Content-Length": str(len(body)),
        "Content-Type": content_type,
    }
    response = h11.Response(status_code=code, reason=code.phrase, headers=list(headers.items()))
    head = h11.Connection(h11.SERVER).send(response)
    return head if request and request.method == b"HEAD" else head + body
