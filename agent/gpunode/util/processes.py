"""The peer of a Unix socket, and the environment of a child process."""

import os
import socket
import struct
from typing import NamedTuple


class Peer(NamedTuple):
    """The process at the other end of a Unix socket."""

    pid: int
    uid: int
    gid: int


def peer_of(connection: socket.socket) -> Peer:
    """Returns the peer of a connected Unix socket, as the kernel recorded it. Raises OSError."""
    ucred = struct.Struct("iII")
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, ucred.size)
    return Peer(*ucred.unpack(packed))


def listener_pid(path: str) -> int | None:
    """Returns the process that listens on a Unix socket, or None if none does."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        return None if connection.connect_ex(path) else peer_of(connection).pid


def inherited_environment() -> dict[str, str]:
    """Returns our environment without NOTIFY_SOCKET.

    systemd's tools report to that socket, and systemd logs a warning for each child that does.
    """
    return {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
