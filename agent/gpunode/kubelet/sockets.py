"""Checks whether a socket in kubelet's plugin directory is new, and whether it is listening."""

import socket
from pathlib import Path

KUBELET_SOCKET = "kubelet.sock"

FileIdentity = tuple[int, int, int] | None


def identity(path: Path) -> FileIdentity:
    """Returns a value that changes when the file is replaced, or None if there is no file.

    The inode number alone is not enough, since a new file often gets that of the old one.
    """
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def probe(path: Path) -> None:
    """Raises OSError unless something listens on the socket. It sends no data.

    The file's existence proves nothing, since a program that has died leaves its socket behind.
    """
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(str(path))
