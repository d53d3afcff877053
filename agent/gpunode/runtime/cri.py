"""Asks a runtime's socket what kubelet would ask, and who is behind it."""

import asyncio
import socket
import struct
from collections.abc import Collection
from enum import Enum
from typing import Any

from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root

TIMEOUT = 2
LIST_TIMEOUT = 30
VERSION_CALL = "/runtime.v1.RuntimeService/Version"
STATUS_CALL = "/runtime.v1.RuntimeService/Status"
LIST_PODS_CALL = "/runtime.v1.RuntimeService/ListPodSandbox"


class CriState(str, Enum):
    READY = "serves CRI"
    ABSENT = "runs without CRI"
    SILENT = "does not answer CRI calls"
    STOPPED = "is not running"
    FORBIDDEN = "may not be asked by this user"


def cri_state(root: Root, path: str) -> CriState:
    try:
        _connect(root, path).close()
    except PermissionError:
        return CriState.FORBIDDEN
    except (BlockingIOError, TimeoutError):
        return CriState.SILENT
    except OSError:
        return CriState.STOPPED
    return asyncio.run(_ask_version(str(root.path(path))))


def pods_using(root: Root, path: str, handlers: Collection[str]) -> list[str]:
    """The running pods, as namespace/name, that have asked for one of these handlers."""
    if not handlers or cri_state(root, path) is not CriState.READY:
        return []
    return sorted(_pods_in(asyncio.run(_call(str(root.path(path)), LIST_PODS_CALL)), handlers))


async def ready_pod_uids(root: Root, path: str) -> set[str]:
    """Returns the UIDs of the pods whose sandboxes run."""
    uid = 2
    pods = _ready_pods(await _call(str(root.path(path)), LIST_PODS_CALL))
    return {metadata.get(uid, b"").decode() for metadata, _ in pods}


async def describe_runtime(root: Root, path: str) -> tuple[str, str, str]:
    """The running daemon's name, its version, and containerd's configuration as JSON."""
    name, version, info, verbose = 2, 3, 2, b"\x08\x01"
    said = dict(_fields(await _call(str(root.path(path)), VERSION_CALL)))
    status = _fields(await _call(str(root.path(path)), STATUS_CALL, verbose))
    entries = (dict(_fields(entry)) for number, entry in status if number == info)
    config = next((each.get(2, b"") for each in entries if each.get(1) == b"config"), b"")
    return said.get(name, b"").decode(), said.get(version, b"").decode(), config.decode()


def listener_pid(root: Root, path: str) -> int | None:
    credentials = struct.Struct("3i")
    try:
        with _connect(root, path) as connection:
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    except OSError:
        return None
    return int(credentials.unpack(peer)[0])


def socket_identity(root: Root, path: str) -> str | None:
    """Tells one run of a daemon from the next, since each makes its socket anew."""
    try:
        status = root.path(path).stat()
    except OSError:
        return None
    return f"{status.st_ino}:{status.st_mtime_ns}"


def _connect(root: Root, path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(TIMEOUT)
        connection.connect(str(root.path(path)))
    except OSError:
        connection.close()
        raise
    return connection


async def _ask_version(path: str) -> CriState:
    from google.protobuf.empty_pb2 import Empty
    from grpclib import GRPCError, Status
    from grpclib.client import Channel, UnaryUnaryMethod
    from grpclib.exceptions import ProtocolError, StreamTerminatedError

    async with Channel(path=path) as channel:
        # Only the status matters, and any message can be read as an empty one.
        version = UnaryUnaryMethod(channel, VERSION_CALL, Empty, Empty)
        try:
            await asyncio.wait_for(version(Empty()), TIMEOUT)
        except GRPCError as error:
            # Any other error is what containerd gives while it recovers its containers.
            return CriState.ABSENT if error.status is Status.UNIMPLEMENTED else CriState.SILENT
        except (OSError, asyncio.TimeoutError, ProtocolError, StreamTerminatedError):
            return CriState.SILENT
    return CriState.READY


async def _call(path: str, call: str, request: bytes = b"") -> bytes:
    from google.protobuf.empty_pb2 import Empty
    from grpclib import GRPCError
    from grpclib.client import Channel, UnaryUnaryMethod
    from grpclib.exceptions import ProtocolError, StreamTerminatedError

    async with Channel(path=path) as channel:
        method = UnaryUnaryMethod(channel, call, Empty, Empty)
        try:
            reply = await asyncio.wait_for(method(Empty.FromString(request)), LIST_TIMEOUT)
        except (
            GRPCError,
            OSError,
            asyncio.TimeoutError,
            ProtocolError,
            StreamTerminatedError,
        ) as error:
            raise GpunodeError(f"the runtime does not answer: {describe(error)}") from None
    return reply.SerializeToString()


def _fields(message: bytes) -> list[tuple[int, Any]]:
    """Reading the few fields that we need by number spares us CRI's whole schema."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    unknown: Any = UnknownFieldSet(Empty.FromString(message))
    return [(each.field_number, each.data) for each in unknown]


def _ready_pods(reply: bytes) -> list[tuple[dict[int, Any], str]]:
    """Returns the metadata and the handler of each sandbox that runs."""
    metadata, state, handler = 2, 3, 7
    pods = [dict(_fields(item)) for _, item in _fields(reply)]
    # The state is left out when it is zero, which means ready.
    ready = (pod for pod in pods if not pod.get(state))
    return [(dict(_fields(pod[metadata])), pod.get(handler, b"").decode()) for pod in ready]


def _pods_in(reply: bytes, handlers: Collection[str]) -> list[str]:
    name, namespace = 1, 3
    using = (metadata for metadata, handler in _ready_pods(reply) if handler in handlers)
    return [f"{each.get(namespace, b'').decode()}/{each[name].decode()}" for each in using]
