"""Asks the running agent, through its control sockets."""

import contextlib
import json
import socket
import struct
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpunode.daemon.instance import AgentLock
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import RUNTIME_DIRECTORY, Root

CONTROL_SOCKET = f"{RUNTIME_DIRECTORY}/control.sock"
# The name of a second socket beside that one. Only root may connect to it, so no other user can
# fill its queue.
ROOT_SOCKET_NAME = "root.sock"
TIMEOUT = 10
RETRY_INTERVAL = 0.02
MAX_REASON_LENGTH = 200
MAX_PAUSE_SECONDS = 7 * 24 * 3600


class AgentUnreachableError(GpunodeError):
    """The agent gave no answer. That does not mean that it is stopped: see `is_agent_running`."""


class Peer(NamedTuple):
    pid: int
    uid: int
    gid: int


def ask_agent(root: Root, command: str, timeout: float = TIMEOUT, **arguments: object) -> Any:
    """Returns the agent's answer. An agent that is busy or starting has `timeout` seconds."""
    with _connection(root, timeout) as connection:
        connection.sendall(json.dumps({"command": command, **arguments}).encode() + b"\n")
        with connection.makefile("rb") as replies:
            reply = json.loads(replies.readline())
    if "error" in reply:
        raise GpunodeError(reply["error"])
    return reply["result"]


def agent_pid(root: Root) -> int:
    with _connection(root, TIMEOUT) as connection:
        return peer_of(connection).pid


def is_agent_running(root: Root) -> bool:
    """Whether an agent's process exists, even one that is starting, frozen or overloaded."""
    if AgentLock(root).holder():
        return True
    # For users who may not look at the lock.
    try:
        _connect(root).close()
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return True


def peer_of(connection: socket.socket) -> Peer:
    """The process at the other end of a Unix socket."""
    layout = struct.Struct("iII")
    return Peer(
        *layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    )


@contextlib.contextmanager
def _connection(root: Root, timeout: float) -> Iterator[socket.socket]:
    """A connection to the agent. A failure on it becomes an AgentUnreachableError."""
    deadline = time.monotonic() + timeout
    try:
        with _connect_by(root, deadline) as connection:
            connection.settimeout(max(deadline - time.monotonic(), RETRY_INTERVAL))
            yield connection
    except (OSError, ValueError) as error:
        cause = describe(error) if isinstance(error, OSError) else "it hung up"
        if isinstance(error, BlockingIOError):
            cause = "its queue of connections is full"
        state = "is running, but does not answer" if is_agent_running(root) else "does not answer"
        raise AgentUnreachableError(
            f"the agent {state} at {root.path(CONTROL_SOCKET)}: {cause}\n"
            "See `systemctl status gpunode`."
        ) from None


def _connect_by(root: Root, deadline: float) -> socket.socket:
    """Tries again while the queue is full, or while an agent runs that has no socket yet."""
    while True:
        try:
            return _connect(root)
        except OSError as error:
            may_come = isinstance(error, BlockingIOError) or AgentLock(root).holder()
            if not may_come or time.monotonic() >= deadline:
                raise
        time.sleep(RETRY_INTERVAL)


def _connect(root: Root) -> socket.socket:
    """Connects to root's socket if this user can, and otherwise to everyone's. Never waits."""
    public = root.path(CONTROL_SOCKET)
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    try:
        try:
            connection.connect(str(public.with_name(ROOT_SOCKET_NAME)))
        except OSError:
            connection.connect(str(public))
    except OSError:
        connection.close()
        raise
    return connection
