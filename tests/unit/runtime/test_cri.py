"""Listing pods from a stand-in runtime, whose response is encoded with CRI's field numbers."""

import asyncio

from google.protobuf.empty_pb2 import Empty
from grpclib.const import Cardinality, Handler
from grpclib.server import Server

from gpunode.runtime.cri import pods_among, pods_using, ready_pod_uids
from gpunode.util.root import Root

NOT_READY = b"\x18\x01"


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def sandbox(name, handler, state=b""):
    metadata = field(1, name) + field(2, b"uid-" + name) + field(3, b"ml")
    return field(1, field(1, b"id") + field(2, metadata) + state + field(7, handler))


class StandInRuntime:
    """Sends fixed bytes, which an Empty message carries as unknown fields."""

    def __init__(self, **responses):
        self.responses = responses

    def __mapping__(self):
        return {
            f"/runtime.v1.RuntimeService/{method}": self._handler(response)
            for method, response in self.responses.items()
        }

    def _handler(self, response):
        async def answer(stream):
            await stream.recv_message()
            await stream.send_message(Empty.FromString(response))

        return Handler(answer, Cardinality.UNARY_UNARY, Empty, Empty)


async def test_only_ready_pods_are_listed(root):
    pods = sandbox(b"a", b"nvidia") + sandbox(b"b", b"") + sandbox(b"c", b"nvidia", NOT_READY)
    server = Server([StandInRuntime(Version=b"", ListPodSandbox=pods)])
    await server.start(path=str(root / "cri.sock"))
    try:
        assert await ready_pod_uids(Root(root), "/cri.sock") == {"uid-a", "uid-b"}
        assert await asyncio.to_thread(pods_using, Root(root), "/cri.sock", {"nvidia"}) == ["ml/a"]
        uids = {"uid-b", "uid-c"}
        assert await asyncio.to_thread(pods_among, Root(root), "/cri.sock", uids) == ["ml/b"]
    finally:
        server.close()
