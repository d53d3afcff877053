"""Asks a runtime's socket what kubelet would ask, and who is behind it."""

import asyncio
import socket
import struct
from enum import Enum

from gpunode.base.root import Root

TIMEOUT = 2
VERSION_CALL = "/runtime.v1.RuntimeService/Version"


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


def listener_pid(root: Root, path: str) -> int | None:
    credentials = struct.Struct("3i")
    try:
        with _connect(root, path) as connection:
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    except OSError:
        return None
    return int(credentials.unpack(peer)[0])


def incarnation(root: Root, path: str) -> str | None:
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
