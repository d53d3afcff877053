"""A small gRPC server on top of h2, for calls that have a single request message.

grpclib's server gives every call a task, a queue and metadata, which cost more than the work of
admitting a pod. Here a response is sent in the same turn of the event loop as its request is read.
"""

import asyncio
import logging
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import cast
from urllib.parse import quote

from grpclib import GRPCError, Status
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError

from gpunode.util.errors import describe

log = logging.getLogger(__name__)

# The prefix of each gRPC message: whether it is compressed, and its length.
PREFIX = struct.Struct(">?I")
# A GOAWAY frame: its length of 8 and its type, no flags, stream 0, the last stream, and no error.
GOAWAY = struct.Struct(">4s5xI4x")
GOAWAY_HEAD = b"\0\0\x08\x07"
# gRPC's usual limit.
MAX_REQUEST_BYTES = 4 * 1024 * 1024
READ_BYTES = 16 * 1024
HEADERS = ((b":status", b"200"), (b"content-type", b"application/grpc"))
# Checking headers would only cost time: we read one header, and write constants.
H2_CONFIG = H2Configuration(
    client_side=False,
    validate_inbound_headers=False,
    validate_outbound_headers=False,
    normalize_inbound_headers=False,
    normalize_outbound_headers=False,
)


class Call:
    """One gRPC call: the request received so far, and the response that is yet to be sent."""

    def __init__(self, path: str, flush: Callable[[], None]) -> None:
        self.path = path
        self.received = bytearray()
        self.has_sent_headers = False
        self.unsent = bytearray()
        self.trailers: list[tuple[str, str]] = []
        self.all_sent = asyncio.Event()
        self._flush = flush

    @property
    def request(self) -> bytes:
        """The request message. Raises GRPCError if it is too large, incomplete or compressed."""
        if len(self.received) > MAX_REQUEST_BYTES:
            raise GRPCError(Status.RESOURCE_EXHAUSTED, f"over {MAX_REQUEST_BYTES} bytes of request")
        message = bytes(self.received[PREFIX.size :])
        if self.received[: PREFIX.size] != PREFIX.pack(False, len(message)):
            raise GRPCError(Status.UNIMPLEMENTED, "a request is one whole, uncompressed message")
        return message

    def answer(self, message: bytes) -> None:
        """Sends the only response message, and ends the call."""
        self.unsent += PREFIX.pack(False, len(message)) + message
        self.end()

    async def send(self, message: bytes) -> None:
        """Sends one message of a stream. It waits until the peer reads, so none pile up."""
        self.unsent += PREFIX.pack(False, len(message)) + message
        self.all_sent.clear()
        self._flush()
        await self.all_sent.wait()

    def end(self, status: Status = Status.OK, reason: str | None = None) -> None:
        """Ends the call with this status, unless it has ended already."""
        if not self.trailers:
            self.trailers = [("grpc-status", str(status.value))]
            self.trailers += [("grpc-message", quote(reason, errors="replace"))] if reason else []
            self._flush()

    def fail(self, error: Exception) -> None:
        """Ends the call with an error. Any but a GRPCError is a bug, and is logged."""
        if isinstance(error, GRPCError):
            self.end(error.status, error.message)
        else:
            log.error("%s failed", self.path, exc_info=error)
            self.end(Status.INTERNAL, "gpunode failed, and its log says why")


@dataclass(frozen=True)
class Methods:
    """A service's methods, by their gRPC path.

    A unary method that cannot answer at once returns an awaitable that answers later. A stream ends
    when its method returns, and is cancelled when the peer disconnects.
    """

    unary: Mapping[str, Callable[[Call], Awaitable[None] | None]]
    streaming: Mapping[str, Callable[[Call], Awaitable[None]]]


class Connection(asyncio.BufferedProtocol):
    """One client's HTTP/2 connection, which passes its calls to the service's methods."""

    def __init__(self, methods: Methods) -> None:
        self._methods = methods
        self._h2 = H2Connection(H2_CONFIG)
        # Without a buffer of our own, asyncio would allocate 256 KiB for each read.
        self._buffer = memoryview(bytearray(READ_BYTES))
        self._calls: dict[int, Call] = {}
        self._streams: dict[int, asyncio.Future[None]] = {}
        self._is_detached = False

    @property
    def is_idle(self) -> bool:
        """Whether everything has been sent, and the only open calls are streams that have begun."""
        is_answered = all(
            call.path in self._methods.streaming and call.has_sent_headers and not call.unsent
            for call in self._calls.values()
        )
        return is_answered and not self._transport.get_write_buffer_size()

    def detach(self) -> socket.socket | None:
        """Stops using an idle connection, and returns its socket with the streams still open.

        The peer is told to send further calls, and any that we have not read, on a new connection.
        h2 would close the streams along with its GOAWAY, so the frame is written here.
        """
        if self._transport.is_closing():
            return None
        self._is_detached = True
        self._transport.write(GOAWAY.pack(GOAWAY_HEAD, self._h2.highest_inbound_stream_id))
        detached: socket.socket = self._transport.get_extra_info("socket").dup()
        self._transport.abort()
        return detached

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._h2.initiate_connection()
        self._flush()

    def connection_lost(self, _error: Exception | None) -> None:
        if not self._is_detached:
            self._hang_up()

    def get_buffer(self, _hint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, size: int) -> None:
        try:
            received = self._h2.receive_data(bytes(self._buffer[:size]))
        except ProtocolError as error:
            log.warning("hung up on a peer that broke HTTP/2: %s", describe(error))
            self._hang_up()
            return
        # h2 has processed all of these events already. So handle them all before starting any call,
        # because a call that a later event resets must not start.
        for event in received:
            self._handle(event)
        for event in received:
            if isinstance(event, events.StreamEnded) and event.stream_id in self._calls:
                self._start(event.stream_id)
        self._flush()

    def _handle(self, event: events.Event) -> None:
        match event:
            case events.RequestReceived():
                path = dict(event.headers).get(b":path", b"").decode(errors="replace")
                self._calls[event.stream_id] = Call(path, self._flush)
            case events.DataReceived():
                call = self._calls.get(event.stream_id)
                if call and len(call.received) <= MAX_REQUEST_BYTES:
                    call.received += event.data
                self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case events.StreamReset():
                self._forget(event.stream_id)
            case events.ConnectionTerminated():
                self._hang_up()

    def _start(self, stream_id: int) -> None:
        call = self._calls[stream_id]
        method = self._methods.streaming.get(call.path) or self._methods.unary.get(call.path)
        try:
            if not method:
                call.end(Status.UNIMPLEMENTED, "no such method")
            elif pending := method(call):
                task = self._streams[stream_id] = asyncio.ensure_future(pending)
                task.add_done_callback(partial(self._finish, call))
        except Exception as error:
            call.fail(error)

    def _finish(self, call: Call, task: asyncio.Future[None]) -> None:
        if task.cancelled():
            return
        try:
            task.result()
        except Exception as error:
            call.fail(error)
        call.end()

    def _flush(self) -> None:
        """Sends all pending data in one write, since each write wakes the peer."""
        for stream_id, call in [*self._calls.items()]:
            if call.unsent or call.trailers:
                self._advance(stream_id, call)
        if not self._transport.is_closing():
            self._transport.write(self._h2.data_to_send())

    def _advance(self, stream_id: int, call: Call) -> None:
        """Queues as much of the call's response as the peer's flow-control window allows."""
        if not call.has_sent_headers:
            self._h2.send_headers(stream_id, HEADERS)
            call.has_sent_headers = True
        while call.unsent:
            window = self._h2.local_flow_control_window(stream_id)
            if (size := min(window, self._h2.max_outbound_frame_size)) <= 0:
                return
            self._h2.send_data(stream_id, bytes(call.unsent[:size]))
            del call.unsent[:size]
        call.all_sent.set()
        if call.trailers:
            self._h2.send_headers(stream_id, call.trailers, end_stream=True)
            self._forget(stream_id)

    def _forget(self, stream_id: int) -> None:
        self._calls.pop(stream_id, None)
        if stream := self._streams.pop(stream_id, None):
            stream.cancel()

    def _hang_up(self) -> None:
        for stream_id in [*self._calls]:
            self._forget(stream_id)
        self._flush()
        self._transport.close()
