"""At most one agent for each host: two would take each other's sockets."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from gpunode.base.errors import GpunodeError, describe
from gpunode.base.files import make_public_directory
from gpunode.base.root import RUNTIME_DIRECTORY, Root


@contextlib.contextmanager
def sole_instance(root: Root) -> Iterator[None]:
    path = root.path(f"{RUNTIME_DIRECTORY}/agent.lock")
    try:
        make_public_directory(path.parent)
        # Private, because whoever can open the file can hold the lock.
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        hint = "Run it as root, or try `gpunode demo`."
        raise GpunodeError(f"the agent cannot start: {describe(error)}\n{hint}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GpunodeError(f"another agent holds {path}; see `gpunode status`") from None
        yield
    finally:
        os.close(descriptor)
