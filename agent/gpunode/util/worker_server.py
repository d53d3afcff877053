"""A worker's end of the pipe to `child.Child`. Apart from that, so that no worker loads asyncio."""

import ctypes
import json
import os
import signal
import sys
import threading
from collections.abc import Callable

PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


class WorkerServer:
    def __init__(self) -> None:
        die_with_parent()
        # A driver library may print, so we talk through a descriptor that it does not know.
        self._pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._one_at_a_time = threading.Lock()

    def serve(self, answer: Callable[[str], object]) -> None:
        """Until the parent closes the pipe or dies."""
        for question in sys.stdin:
            self._send("reply", answer(question.strip()))

    def tell(self, news: object) -> None:
        self._send("news", news)

    def _send(self, kind: str, content: object) -> None:
        # `vars` gives a dataclass's fields without the deep copy that `asdict` makes.
        line = json.dumps([kind, content], default=vars)
        try:
            with self._one_at_a_time:
                print(line, file=self._pipe, flush=True)
        except BrokenPipeError:
            os._exit(0)  # A killed parent's pipes close before its death signal comes.
