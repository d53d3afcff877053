"""The sockets in kubelet's plugin directory."""

import socket
from pathlib import Path

KUBELET_SOCKET = "kubelet.sock"

FileIdentity = tuple[int, int, int] | None


def identity(path: Path) -> FileIdentity:
    """Returns what tells a file from its successor, which often gets the same inode number."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def probe(path: Path) -> None:
    """Raise unless something listens, and send nothing. A dead program leaves its socket behind."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(str(path))
