"""The worker's end of the pipe. It is separate from `worker_client` so as not to load asyncio."""

import ctypes
import json
import os
import signal
import sys
import threading
from collections.abc import Callable

PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Makes the kernel kill this process when its parent exits."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


class WorkerServer:
    """Reads requests from standard input, and writes responses and notifications to the parent."""

    def __init__(self) -> None:
        die_with_parent()
        # A driver library may print to standard output, so the pipe is moved to another descriptor.
        self._pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._lock = threading.Lock()

    def serve(self, respond: Callable[[str], object]) -> None:
        """Responds to each request, until the parent closes the pipe or dies."""
        for request in sys.stdin:
            self._send("reply", respond(request.strip()))

    def notify(self, notification: object) -> None:
        """Sends the parent a notification. Any thread may call this."""
        self._send("news", notification)

    def _send(self, kind: str, content: object) -> None:
        # `vars` gives a dataclass's fields without the deep copy that `asdict` makes.
        line = json.dumps([kind, content], default=vars)
        try:
            with self._lock:
                print(line, file=self._pipe, flush=True)
        except BrokenPipeError:
            # The pipes of a killed parent close before this process gets its death signal.
            os._exit(0)
