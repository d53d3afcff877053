"""Our gRPC framing, against grpcio and against single HTTP/2 frames."""

import asyncio
import io
from functools import partial

import grpc
import pytest
from grpclib import GRPCError, Status
from h2 import events
from h2.connection import H2Connection

from gpunode.deviceplugin.wire import MAX_REQUEST_BYTES, Connection, Methods
from helpers.clock import soon

ODD_TEXT = "100% of\n«gpu»\t%41"
# More than a frame, and than a peer's first window.
LARGE = bytes(range(256)) * 4096


class Service:
    """A gRPC service with a method for each way in which a call can end."""

    def __init__(self):
        self.requests = []
        self.sent = 0
        self.has_ended = asyncio.Event()
        unary = {"/echo": self.echo, "/refuse": self.refuse, "/bug": lambda call: {}[call.path]}
        self.methods = Methods(unary, {"/thrice": self.thrice})

    def echo(self, call):
        self.requests.append(call.request)
        call.answer(call.request)

    def refuse(self, _call):
        raise GRPCError(Status.FAILED_PRECONDITION, ODD_TEXT)

    async def thrice(self, call):
        try:
            for _ in range(3):
                await call.send(call.request)
                self.sent += 1
        finally:
            self.has_ended.set()


@pytest.fixture
async def ask(tmp_path_factory):
    path = tmp_path_factory.mktemp("wire") / "s"
    connect = partial(Connection, Service().methods)
    server = await asyncio.get_running_loop().create_unix_server(connect, path)
    with grpc.insecure_channel(f"unix:{path}") as channel:

        def responses(method, request, **options):
            return list(channel.unary_stream(method)(request, timeout=30, **options))

        yield partial(asyncio.to_thread, responses)
    server.close()


@pytest.mark.parametrize("message", [b"", b"small", LARGE], ids=len)
async def test_messages_arrive_whole(ask, message):
    assert await ask("/echo", message) == [message]
    assert await ask("/thrice", message) == [message] * 3


@pytest.mark.parametrize(
    ("method", "size", "compression", "code", "reason"),
    [
        ("/refuse", 0, None, "FAILED_PRECONDITION", ODD_TEXT),
        ("/bug", 0, None, "INTERNAL", "its log says why"),
        ("/other", 0, None, "UNIMPLEMENTED", "no such method"),
        ("/echo", MAX_REQUEST_BYTES, None, "RESOURCE_EXHAUSTED", "4194304 bytes"),
        ("/echo", 1000, grpc.Compression.Gzip, "UNIMPLEMENTED", "uncompressed"),
        ("/thrice", 1000, grpc.Compression.Gzip, "UNIMPLEMENTED", "uncompressed"),
    ],
)
async def test_a_failed_call_says_why_and_does_not_affect_the_next(
    ask, caplog, method, size, compression, code, reason
):
    with pytest.raises(grpc.RpcError) as failure:
        await ask(method, bytes(size), compression=compression)

    assert (failure.value.code().name, reason in failure.value.details()) == (code, True)
    assert ("KeyError" in caplog.text) == (method == "/bug")
    assert await ask("/echo", b"next") == [b"next"]


class Peer:
    """An HTTP/2 client that is also the transport, so that tests see each write and frame."""

    def __init__(self):
        self.service, self.h2 = Service(), H2Connection()
        self.writes, self.is_closed = [], False
        self.connection = Connection(self.service.methods)
        self.connection.connection_made(self)
        self.h2.initiate_connection()
        self.exchange()

    def write(self, data):
        self.writes += [data] if data else []

    def is_closing(self):
        return self.is_closed

    def close(self):
        self.is_closed = True

    def call(self, path, message):
        stream = self.h2.get_next_available_stream_id()
        where = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": path}
        self.h2.send_headers(stream, [*where.items()])
        data = len(message).to_bytes(5, "big") + message
        for start in range(0, len(data), 10_000):
            self.h2.send_data(stream, data[start : start + 10_000])
        self.h2.end_stream(stream)
        return stream

    def send(self, data=None):
        unread = io.BytesIO(data or self.h2.data_to_send())
        while size := unread.readinto(self.connection.get_buffer(-1)):
            self.connection.buffer_updated(size)

    def exchange(self):
        self.send()
        data, self.writes = b"".join(self.writes), []
        return self.h2.receive_data(data)


def data_in(received):
    return b"".join(event.data for event in received if isinstance(event, events.DataReceived))


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def test_a_response_is_sent_at_once_and_in_one_write():
    peer = Peer()
    peer.call("/echo", b"hi")
    peer.send()

    [write] = peer.writes
    received = peer.h2.receive_data(write)
    assert data_in(received) == b"\0\0\0\0\2hi"
    assert received[-2].headers == [(b"grpc-status", b"0")]
    assert isinstance(received[-1], events.StreamEnded)


def test_a_request_may_come_byte_by_byte():
    peer = Peer()
    peer.call("/echo", b"hi")
    for byte in peer.h2.data_to_send():
        peer.send(bytes([byte]))

    assert data_in(peer.exchange()) == b"\0\0\0\0\2hi"


def test_a_call_that_is_reset_in_the_same_read_never_starts():
    peer = Peer()
    first = peer.call("/echo", b"first")
    peer.call("/echo", b"second")
    peer.h2.reset_stream(first)
    peer.send()
    peer.call("/echo", b"third")
    peer.h2.close_connection()
    peer.send()

    assert (peer.service.requests, peer.is_closed) == ([b"second"], True)


async def test_a_stream_waits_for_a_peer_that_does_not_read_and_then_goes_on():
    peer = Peer()
    stream = peer.call("/thrice", bytes(40_000))
    peer.send()
    await settle()
    assert (peer.service.sent, len(data_in(peer.exchange()))) == (1, 65_535)

    peer.h2.acknowledge_received_data(65_535, stream)
    peer.send()
    await soon(peer.service.has_ended.wait())

    received = peer.exchange()
    assert len(data_in(received)) == 3 * 40_005 - 65_535
    assert isinstance(received[-1], events.StreamEnded)


@pytest.mark.parametrize("how", ["reset", "goodbye", "lost", "garbage"])
async def test_a_stream_ends_however_its_peer_disconnects(how, caplog):
    peer = Peer()
    stream = peer.call("/thrice", bytes(40_000))
    peer.send()
    await settle()
    assert not peer.service.has_ended.is_set()

    if how == "lost":
        peer.connection.connection_lost(None)
    elif how == "garbage":
        peer.send(bytes(9))  # Data for no stream.
    else:
        peer.h2.reset_stream(stream) if how == "reset" else peer.h2.close_connection()
        peer.send()

    await soon(peer.service.has_ended.wait())
    assert (peer.service.sent, peer.is_closed) == (1, how != "reset")
    assert ("broke HTTP/2: Received frame with invalid header" in caplog.text) == (how == "garbage")
