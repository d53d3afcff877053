"""Accesses a container's root file system so that no symlink or mount can lead out of it."""

import ctypes
import errno
import os
import stat
import struct
from io import BufferedReader
from itertools import islice

# Linux has had openat2 since 5.6, with this number on every architecture.
OPENAT2 = 437
RESOLVE_NO_XDEV, RESOLVE_NO_MAGICLINKS, RESOLVE_IN_ROOT = 0x01, 0x02, 0x10
# Symlinks are resolved as the container would resolve them. No path may cross into a mount, since
# the pod's volumes and the host's files are already mounted when the hook runs.
RESOLVE = RESOLVE_NO_XDEV | RESOLVE_NO_MAGICLINKS | RESOLVE_IN_ROOT
NOT_IN_IMAGE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EXDEV, errno.ENAMETOOLONG)
MAX_NAMES = 256

_syscall = ctypes.CDLL(None, use_errno=True).syscall


class RootFs:
    """The image's own files. Anything that has a mount over it counts as missing."""

    def __init__(self, directory: str) -> None:
        self._root = os.open(directory, os.O_PATH | os.O_DIRECTORY)

    def open(self, path: str) -> BufferedReader | None:
        """Returns a regular file for reading, or None if the path leads to anything else."""
        # O_PATH does not really open the file. Opening a device or a FIFO could block or have side
        # effects.
        found = self._resolve(path, os.O_PATH)
        if found is None:
            return None
        try:
            is_regular = stat.S_ISREG(os.fstat(found).st_mode)
            return open(f"/proc/self/fd/{found}", "rb") if is_regular else None
        finally:
            os.close(found)

    def names(self, path: str) -> list[str]:
        """Returns a directory's entries, or none if it is missing or has over `MAX_NAMES`."""
        directory = self._resolve(path, os.O_RDONLY | os.O_DIRECTORY)
        if directory is None:
            return []
        try:
            with os.scandir(directory) as entries:
                names = [entry.name for entry in islice(entries, MAX_NAMES + 1)]
        finally:
            os.close(directory)
        return sorted(names) if len(names) <= MAX_NAMES else []

    def replace(self, path: str, content: bytes) -> None:
        """Replaces a file atomically. A symlink at the path is replaced, not followed."""
        parent, name = os.path.split(path)
        directory = self._resolve(parent, os.O_PATH | os.O_DIRECTORY)
        if directory is None:
            raise FileNotFoundError(f"{parent} is not a directory of the image")
        new = f".{name}.{os.urandom(8).hex()}"
        descriptor = os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                os.fchmod(descriptor, 0o644)
            os.replace(new, name, src_dir_fd=directory, dst_dir_fd=directory)
        except OSError:
            os.unlink(new, dir_fd=directory)
            raise
        finally:
            os.close(directory)

    def _resolve(self, path: str, flags: int) -> int | None:
        """Opens a path within the image, and returns None if the image does not have it."""
        how = struct.pack("3Q", flags | os.O_CLOEXEC, 0, RESOLVE)
        number, root, size = map(ctypes.c_long, (OPENAT2, self._root, len(how)))
        # The kernel returns EAGAIN if anything on the host was renamed or mounted meanwhile.
        while (descriptor := _syscall(number, root, os.fsencode(path), how, size)) < 0:
            code = ctypes.get_errno()
            if code in NOT_IN_IMAGE:
                return None
            if code != errno.EAGAIN:
                raise OSError(code, os.strerror(code), path)
        return int(descriptor)
