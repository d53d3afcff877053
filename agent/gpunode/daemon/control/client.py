"""Sends requests to the running agent through its control sockets."""

import contextlib
import json
import socket
import time
from collections.abc import Iterator
from typing import Any

from gpunode.daemon.agent_lock import AgentLock
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.processes import peer_of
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


def ask_agent(root: Root, command: str, timeout: float = TIMEOUT, **arguments: object) -> Any:
    """Sends a command and returns its result. A busy or starting agent has `timeout` seconds.

    Raises AgentUnreachableError if there is no response, and GpunodeError if the agent refuses.
    """
    with _connection(root, timeout) as connection:
        connection.sendall(json.dumps({"command": command, **arguments}).encode() + b"\n")
        with connection.makefile("rb") as stream:
            response = json.loads(stream.readline())
    if "error" in response:
        raise GpunodeError(response["error"])
    return response["result"]


def agent_pid(root: Root) -> int:
    """Returns the pid of the process that serves the socket. Raises AgentUnreachableError."""
    with _connection(root, TIMEOUT) as connection:
        return peer_of(connection).pid


def is_agent_running(root: Root) -> bool:
    """Whether an agent's process exists, even one that is starting, frozen or overloaded."""
    if AgentLock(root).holder():
        return True
    # Users other than root cannot read the lock, so try the socket too.
    try:
        _connect(root).close()
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return True


@contextlib.contextmanager
def _connection(root: Root, timeout: float) -> Iterator[socket.socket]:
    """Yields a connection to the agent. A failure on it becomes an AgentUnreachableError."""
    deadline = time.monotonic() + timeout
    try:
        with _connect_by(root, deadline) as connection:
            connection.settimeout(max(deadline - time.monotonic(), RETRY_INTERVAL))
            yield connection
    except (OSError, ValueError) as error:
        cause = describe(error) if isinstance(error, OSError) else "it closed the connection"
        if isinstance(error, BlockingIOError):
            cause = "its queue of connections is full"
        state = "is running, but does not answer" if is_agent_running(root) else "does not answer"
        raise AgentUnreachableError(
            f"the agent {state} at {root.path(CONTROL_SOCKET)}: {cause}\n"
            "See `systemctl status gpunode`."
        ) from None


def _connect_by(root: Root, deadline: float) -> socket.socket:
    """Connects, retrying while the queue is full or a running agent has no socket yet."""
    while True:
        try:
            return _connect(root)
        except OSError as error:
            is_worth_retrying = isinstance(error, BlockingIOError) or AgentLock(root).holder()
            if not is_worth_retrying or time.monotonic() >= deadline:
                raise
        time.sleep(RETRY_INTERVAL)


def _connect(root: Root) -> socket.socket:
    """Connects without waiting: to root's socket if permitted, and otherwise to the public one."""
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
