"""Queries a container runtime through its CRI socket, as kubelet does.

The agent imports this module as it starts, so protobuf and grpclib are imported only for a call.
"""

import asyncio
import socket
from collections.abc import Callable, Collection
from enum import Enum
from typing import TYPE_CHECKING, TypeVar

from gpunode.util.errors import GpunodeError, describe
from gpunode.util.processes import peer_of
from gpunode.util.root import Root

if TYPE_CHECKING:
    from gpunode.runtime.api.cri_pb2 import PodSandbox

Response = TypeVar("Response")

SERVICE = "runtime.v1.RuntimeService"
PROBE_TIMEOUT = 2
CALL_TIMEOUT = 30


class NoCriError(GpunodeError):
    """The daemon answers on its socket, but does not serve CRI."""


class CriState(str, Enum):
    """What a probe of the runtime's socket found. A value follows its name in messages."""

    READY = "serves CRI"
    ABSENT = "runs without CRI"
    SILENT = "does not answer CRI calls"
    STOPPED = "is not running"
    FORBIDDEN = "cannot be queried by this user"


def cri_state(root: Root, path: str) -> CriState:
    try:
        _connect(root, path).close()
    except PermissionError:
        return CriState.FORBIDDEN
    except (BlockingIOError, TimeoutError):
        return CriState.SILENT
    except OSError:
        return CriState.STOPPED
    from gpunode.runtime.api.cri_pb2 import VersionResponse

    try:
        asyncio.run(_call(root, path, "Version", VersionResponse, timeout=PROBE_TIMEOUT))
    except NoCriError:
        return CriState.ABSENT
    except GpunodeError:
        # containerd gives other errors while it recovers its containers after a start.
        return CriState.SILENT
    return CriState.READY


def pods_using(root: Root, path: str, handlers: Collection[str]) -> list[str]:
    """Returns the running pods that use one of these handlers, as namespace/name."""
    return _pod_names(root, path, lambda pod: pod.runtime_handler in handlers) if handlers else []


def pods_among(root: Root, path: str, uids: Collection[str]) -> list[str]:
    """Returns the running pods that have one of these UIDs, as namespace/name."""
    return _pod_names(root, path, lambda pod: pod.metadata.uid in uids) if uids else []


async def ready_pod_uids(root: Root, path: str) -> set[str]:
    """Returns the UIDs of the pods whose sandboxes are running."""
    return {pod.metadata.uid for pod in await _ready_pods(root, path)}


async def describe_runtime(root: Root, path: str) -> tuple[str, str, str]:
    """Returns the running daemon's name, its version, and containerd's configuration as JSON."""
    from gpunode.runtime.api.cri_pb2 import StatusRequest, StatusResponse, VersionResponse

    version = await _call(root, path, "Version", VersionResponse)
    status = await _call(root, path, "Status", StatusResponse, StatusRequest(verbose=True))
    return version.runtime_name, version.runtime_version, status.info.get("config", "")


def listener_pid(root: Root, path: str) -> int | None:
    """Returns the pid of the process that listens on a socket, or None if it cannot be reached."""
    try:
        with _connect(root, path) as connection:
            return peer_of(connection).pid
    except OSError:
        return None


def socket_identity(root: Root, path: str) -> str | None:
    """Returns a value that changes when a daemon restarts, since it then makes a new socket."""
    try:
        status = root.path(path).stat()
    except OSError:
        return None
    return f"{status.st_ino}:{status.st_mtime_ns}"


def _connect(root: Root, path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(PROBE_TIMEOUT)
        connection.connect(str(root.path(path)))
    except OSError:
        connection.close()
        raise
    return connection


def _pod_names(root: Root, path: str, is_wanted: Callable[["PodSandbox"], bool]) -> list[str]:
    if cri_state(root, path) is not CriState.READY:
        return []
    pods = filter(is_wanted, asyncio.run(_ready_pods(root, path)))
    return sorted(f"{pod.metadata.namespace}/{pod.metadata.name}" for pod in pods)


async def _ready_pods(root: Root, path: str) -> list["PodSandbox"]:
    from gpunode.runtime.api.cri_pb2 import SANDBOX_READY, ListPodSandboxResponse

    response = await _call(root, path, "ListPodSandbox", ListPodSandboxResponse)
    return [pod for pod in response.items if pod.state == SANDBOX_READY]


async def _call(
    root: Root,
    path: str,
    method: str,
    response_type: type[Response],
    request: object = None,
    timeout: float = CALL_TIMEOUT,
) -> Response:
    """Calls a method of CRI's RuntimeService, by default with an empty request."""
    from google.protobuf.empty_pb2 import Empty
    from grpclib import GRPCError, Status
    from grpclib.client import Channel, UnaryUnaryMethod
    from grpclib.exceptions import ProtocolError, StreamTerminatedError

    request = request or Empty()
    failures = (GRPCError, OSError, asyncio.TimeoutError, ProtocolError, StreamTerminatedError)
    async with Channel(path=str(root.path(path))) as channel:
        call = UnaryUnaryMethod(channel, f"/{SERVICE}/{method}", type(request), response_type)
        try:
            return await asyncio.wait_for(call(request), timeout)
        except failures as error:
            is_absent = isinstance(error, GRPCError) and error.status is Status.UNIMPLEMENTED
            error_type = NoCriError if is_absent else GpunodeError
            raise error_type(f"the runtime does not answer: {describe(error)}") from None
